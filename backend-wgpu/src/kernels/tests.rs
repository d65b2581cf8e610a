//! Every kernel is valid, and translates for all three of wgpu's drivers. That needs no device. It does not show that
//! Apple's or Microsoft's compiler accepts the translation.

use std::collections::HashSet;
use std::error::Error;

use hotseat_backend_api::op::{LONGEST_INDEX_KEY, MOST_STREAMS};
use naga::back::{hlsl, msl, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ResourceBinding, ShaderStage, StorageAccess};

use super::attention::lane_stores::dynamic_lane_stores;
use super::*;
use crate::dispatch::MOST_BINDINGS;
use crate::features::{Loading, Matrices};

type Outcome = Result<(), Box<dyn Error>>;

/// What Vulkan guarantees, and all that Direct3D 12 has.
const MOST_IMMEDIATE_BYTES: u32 = 128;
/// What every adapter has.
const MOST_WORKGROUP_BYTES: u32 = 16 << 10;

/// Joins lists of samples, one for each variant of an enum. It does not compile if a variant is missing.
macro_rules! samples_of_every_variant {
    ($($variant:pat => $samples:expr),+ $(,)?) => {{
        let mut all = Vec::new();
        $(
            let samples = Vec::from_iter($samples);
            assert!(!samples.is_empty() && samples.iter().all(|sample| matches!(sample, $variant)), "{samples:?}");
            all.extend(samples);
        )+
        match all[0] {
            $($variant => {})+
        }
        all
    }};
}

fn light_kernels() -> Vec<Kernel> {
    let ops = samples_of_every_variant! {
        LightOp::Quantise => [LightOp::Quantise],
        LightOp::Gate => [LightOp::Gate],
        LightOp::RmsNorm => [LightOp::RmsNorm],
        LightOp::RmsNormInPlace => [LightOp::RmsNormInPlace],
        LightOp::AddNorm => [LightOp::AddNorm],
        LightOp::GatedNorm => [LightOp::GatedNorm],
        LightOp::SoftCap => [LightOp::SoftCap],
        LightOp::NormAdd => [LightOp::NormAdd],
        LightOp::GateStreams { .. } => [LightOp::GateStreams { streams: 4 }],
        LightOp::WeighStreams { .. } => [LightOp::WeighStreams { streams: 4 }],
        LightOp::WriteStreams { .. } => [1, MOST_STREAMS].map(|streams| LightOp::WriteStreams { streams }),
        LightOp::GateByMatch => [LightOp::GateByMatch],
    };
    let both_ways = |op| [LightKernel::new(op), LightKernel::of_span(op, 2048).rounding()];
    ops.into_iter().flat_map(both_ways).map(Kernel::Light).collect()
}

fn indexer_kernels() -> Vec<Kernel> {
    use IndexerKernel::*;
    let kernels = samples_of_every_variant! {
        PoolByMean { .. } => [PoolByMean { dim: LONGEST_INDEX_KEY }],
        PoolByGates { .. } => [PoolByGates { dim: 40 }],
        ScorePools { .. } => [4, 32].map(|heads| ScorePools { heads, dim: 128 }),
        SelectPools => [SelectPools],
    };
    kernels.into_iter().map(Kernel::Indexer).collect()
}

fn products(jobs: fn(Product, DType) -> Kernel, dtypes: &[DType]) -> Vec<Kernel> {
    let bodies = samples_of_every_variant! {
        Product::Vector => [Product::Vector],
        Product::Tiled => [Product::Tiled],
    };
    bodies.into_iter().flat_map(|body| dtypes.iter().map(move |&dtype| jobs(body, dtype))).collect()
}

/// A source of jobs knows nothing of weight types, so only one of them is taken with all.
fn kernels() -> Vec<Kernel> {
    let all_types: Vec<DType> = DType::ALL.iter().copied().filter(|&dtype| unpacker(dtype).is_some()).collect();
    let some_types = [DType::F16, DType::Q4_K];
    let delta_heads = [DeltaHeads::new(16, 32, 128, 128), DeltaHeads::new(1, 1, 8, 8), DeltaHeads::new(1, 1, 256, 8)];
    let both_fadings = |heads| [Fading::ByHead, Fading::ByChannel].map(|fading| Kernel::DeltaRule(heads, fading));
    samples_of_every_variant! {
        Kernel::Add => [Kernel::Add],
        Kernel::Hadamard => [Kernel::Hadamard],
        Kernel::Gather => [Kernel::Gather],
        Kernel::ScatterAdd => [Kernel::ScatterAdd],
        Kernel::Light(_) => light_kernels(),
        Kernel::Route { .. } => [Kernel::Route { experts: 2048 }],
        Kernel::RouteBySigmoid { .. } => [Kernel::RouteBySigmoid { experts: 2048, groups: 1024, top_k: 256 }],
        Kernel::Convolve { .. } => [Kernel::Convolve { taps: 4 }],
        Kernel::DeltaRule(..) => delta_heads.into_iter().flat_map(both_fadings),
        Kernel::Dense(..) => products(Kernel::Dense, &all_types),
        Kernel::Routed(..) => products(Kernel::Routed, &some_types),
        Kernel::Listed(..) => products(Kernel::Listed, &some_types),
        Kernel::GroupByExpert => [Kernel::GroupByExpert],
        Kernel::Combine => [Kernel::Combine],
        Kernel::CombineListed => [Kernel::CombineListed],
        Kernel::Attention(_) => AttentionKernel::samples().into_iter().map(Kernel::Attention),
        Kernel::Indexer(_) => indexer_kernels(),
        Kernel::SubgroupProbe => [Kernel::SubgroupProbe],
    }
}

/// A kernel's source, as naga has read it.
struct Shader {
    module: Module,
}

/// A storage buffer that a shader declares.
struct Buffer {
    binding: ResourceBinding,
    is_written: bool,
}

impl Shader {
    fn parse(source: &str) -> Result<Self, Box<dyn Error>> {
        Ok(Self { module: naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))? })
    }

    fn validate(&self, capabilities: Capabilities) -> Result<ModuleInfo, Box<dyn Error>> {
        Ok(Validator::new(ValidationFlags::all(), capabilities).validate(&self.module)?)
    }

    fn entry_point(&self) -> (ShaderStage, String) {
        (ShaderStage::Compute, self.module.entry_points[0].name.clone())
    }

    fn bytes_in(&self, space: AddressSpace) -> u32 {
        let globals = self.module.global_variables.iter().filter(|(_, global)| global.space == space);
        globals.map(|(_, global)| self.module.types[global.ty].inner.size(self.module.to_ctx())).sum()
    }

    /// In the order of their bindings.
    fn buffers(&self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for (_, global) in self.module.global_variables.iter() {
            if let (AddressSpace::Storage { access }, Some(binding)) = (global.space, global.binding) {
                buffers.push(Buffer { binding, is_written: access.contains(StorageAccess::STORE) });
            }
        }
        buffers.sort_by_key(|buffer| buffer.binding);
        buffers
    }

    fn translate_to_spirv(&self) -> Outcome {
        let info = self.validate(spv::supported_capabilities())?;
        let options = spv::Options { lang_version: (1, 3), ..Default::default() };
        spv::write_vec(&self.module, &info, &options, None)?;
        Ok(())
    }

    /// As in wgpu-hal's `metal/device.rs`, the immediates take the first slot and the buffers' sizes the last.
    fn translate_to_msl(&self, lang_version: (u8, u8)) -> Outcome {
        let mut resources = msl::EntryPointResources { immediates_buffer: Some(0), ..Default::default() };
        for (slot, buffer) in (1..).zip(self.buffers()) {
            let target = msl::BindTarget { buffer: Some(slot), mutable: buffer.is_written, ..Default::default() };
            resources.resources.insert(buffer.binding, target);
            resources.sizes_buffer = Some(slot + 1);
        }
        let restrict = BoundsCheckPolicy::Restrict;
        let options = msl::Options {
            lang_version,
            per_entry_point_map: [(self.entry_point().1, resources)].into(),
            fake_missing_bindings: false,
            bounds_check_policies: BoundsCheckPolicies { index: restrict, buffer: restrict, ..Default::default() },
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            ..Default::default()
        };
        let pipeline = msl::PipelineOptions { entry_point: Some(self.entry_point()), ..Default::default() };
        let info = self.validate(msl::supported_capabilities())?;
        let (_, translation) = msl::write_string(&self.module, &info, &options, &pipeline)?;
        // A binding that has no slot is reported only here.
        translation.entry_point_names[0].clone()?;
        Ok(())
    }

    /// As in wgpu-hal's `dx12/device.rs`, the immediates are the first constant buffer, and the buffers that are read
    /// are counted apart from those that are written.
    fn translate_to_hlsl(&self, shader_model: hlsl::ShaderModel) -> Outcome {
        let mut options = hlsl::Options {
            shader_model,
            immediates_target: Some(hlsl::BindTarget::default()),
            fake_missing_bindings: false,
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            ..Default::default()
        };
        for is_written in [false, true] {
            let of_kind = self.buffers().into_iter().filter(|buffer| buffer.is_written == is_written);
            for (register, buffer) in (0..).zip(of_kind) {
                options.binding_map.insert(buffer.binding, hlsl::BindTarget { register, ..Default::default() });
            }
        }
        let pipeline = hlsl::PipelineOptions { entry_point: Some(self.entry_point()), ..Default::default() };
        let info = self.validate(hlsl::supported_capabilities())?;
        let mut text = String::new();
        let reflection = hlsl::Writer::new(&mut text, &options, &pipeline).write(&self.module, &info, None)?;
        reflection.entry_point_names[0].clone()?;
        Ok(())
    }
}

fn translate(source: &str, features: Features) -> Outcome {
    let shader = Shader::parse(source)?;
    let immediate_bytes = shader.bytes_in(AddressSpace::Immediate);
    if immediate_bytes > MOST_IMMEDIATE_BYTES {
        return Err(format!("{immediate_bytes} bytes of immediates").into());
    }
    let workgroup_bytes = shader.bytes_in(AddressSpace::WorkGroup);
    if workgroup_bytes > MOST_WORKGROUP_BYTES {
        return Err(format!("{workgroup_bytes} bytes of workgroup memory").into());
    }
    if shader.buffers().len() > MOST_BINDINGS {
        return Err(format!("{} storage buffers", shader.buffers().len()).into());
    }
    shader.translate_to_spirv()?;
    shader.translate_to_msl((2, 1))?;
    if features != Features::default() {
        // The first shader model that has halves.
        return shader.translate_to_hlsl(hlsl::ShaderModel::V6_2);
    }
    // Without features, the compiler may be FXC.
    if let Some(place) = dynamic_lane_stores(source).first() {
        return Err(format!("FXC may reject the store to `{place}`").into());
    }
    shader.translate_to_hlsl(hlsl::ShaderModel::V5_1)
}

#[test]
fn every_kernel_translates_to_spirv_msl_and_hlsl() {
    let none = Features::default();
    let without_int8 = Features { subgroups: true, f16: true, ..none };
    // Most kernels are the same with some features as without.
    let mut translated = HashSet::new();
    for features in [none, without_int8, Features { int8: true, ..without_int8 }] {
        for kernel in kernels() {
            let source = kernel.source(features);
            if translated.insert(source.clone()) {
                translate(&source, features).unwrap_or_else(|error| panic!("{kernel:?} with {features:?}: {error:?}"));
            }
        }
    }
}

/// Direct3D 12 has no cooperative matrices.
#[test]
fn the_kernels_on_cooperative_matrices_translate_to_spirv_and_msl() -> Outcome {
    let on_vulkan = Matrices { side: 16, widest_subgroup: 64, loading: Loading::Vectors };
    let on_metal = Matrices { side: 8, widest_subgroup: 32, loading: Loading::Scalars };
    for matrices in [on_vulkan, on_metal] {
        let features = Features { subgroups: true, f16: true, int8: matrices == on_vulkan, matrices: Some(matrices) };
        for kernel in super::matrices::tests::largest_kernels(matrices) {
            let shader = Shader::parse(&kernel.source(features))?;
            // MSL has had `simdgroup_matrix` since 2.3.
            let outcome =
                if matrices == on_metal { shader.translate_to_msl((2, 3)) } else { shader.translate_to_spirv() };
            outcome.unwrap_or_else(|error| panic!("{kernel:?} with {features:?}: {error:?}"));
        }
    }
    Ok(())
}
