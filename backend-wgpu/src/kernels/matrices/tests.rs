//! The kernels on cooperative matrices, against the plain kernels on the same adapter.
//!
//! Few software adapters have matrices, so the tests that need a device are ignored, and `.ci/matrices` runs them.

use hotseat_backend_api::op::{Attention, Experts, KvCache, Matmul, RopePairs, SparseAttention, State};
use hotseat_backend_api::{
    Backend, DType, ExpertStore, HostBytes, Layout, Matrix, Op, OpenOptions, Plugin, Result, View, conformance,
};
use wgpu::naga::back::spv;
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::naga::{self, AddressSpace};

use super::*;
use crate::WgpuPlugin;
use crate::backend::WgpuBackend;
use crate::features::Features;
use crate::kernels::{AttentionKernel, Heads, Kernel, Product};

/// Rounding to halves costs about 3e-4 of a row's length.
const TOLERANCE: f32 = 1e-3;

/// The rows of some operations' outputs.
type Rows = Vec<Vec<f32>>;
type Case = fn(&mut WgpuBackend) -> Result<Rows>;

/// Requires that each case gives the same with the features that `choose` makes of the adapter's as without matrices.
fn assert_agrees(choose: impl Fn(Features) -> Features, cases: &[Case]) -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let (_, adapter) = plugin.adapters().find(|(id, _)| *id == device.id).unwrap();
        let features = choose(Features::of(adapter));
        assert!(features.matrices.is_some(), "{} has no cooperative matrices", device.name);
        let mut tested = WgpuBackend::open(adapter, device.clone(), features)?;
        let mut plain = WgpuBackend::open(adapter, device.clone(), Features { matrices: None, ..features })?;
        for (index, case) in cases.iter().enumerate() {
            let got = case(&mut tested)?;
            let want = case(&mut plain)?;
            assert_ne!(got, want, "case {index} did not reach the matrices");
            for (row, (got, want)) in got.iter().zip(&want).enumerate() {
                let error = length(got.iter().zip(want).map(|(got, want)| got - want));
                let allowed = f64::from(TOLERANCE) * length(want.iter().copied());
                assert!(error <= allowed, "case {index}, row {row}: {error:e} is over {allowed:e}, with {features:?}");
            }
        }
    }
    Ok(())
}

fn length(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// A multiple of 1/64 between -1 and 1, which a half holds exactly.
fn noise(row: usize, column: usize) -> f32 {
    let angle = ((row * 7919 + column * 104_729) % 65_521).pow(2) as f64;
    (64.0 * angle.sin()).round() as f32 / 64.0
}

fn put(backend: &mut WgpuBackend, rows: usize, width: usize, value: impl Fn(usize, usize) -> f32) -> Result<View> {
    let view = View::new(backend.create_buffer(rows * width)?, rows, width);
    let values: Vec<f32> = (0..view.floats()).map(|at| value(at / width, at % width)).collect();
    backend.write(view, &values)?;
    Ok(view)
}

fn run(backend: &mut WgpuBackend, op: Op, output: View) -> Result<Rows> {
    let mut values = Vec::new();
    backend.enqueue(&op)?;
    backend.read(&[output], &mut values)?;
    Ok(values.chunks(output.width).map(<[f32]>::to_vec).collect())
}

/// 37 tokens, whose sizes range from zero through far below the least half to far above the largest.
fn multiply(backend: &mut WgpuBackend, matrix: &Matrix) -> Result<Rows> {
    let sizes = [1.0, 1e9, 1e-9, 0.0];
    let outlier = |column: usize| if column == matrix.cols() - 3 { 30.0 } else { 1.0 };
    let input = put(backend, 37, matrix.cols(), |row, column| sizes[row % 4] * outlier(column) * noise(row, column))?;
    let output = put(backend, input.rows, matrix.rows(), |_, _| 0.0)?;
    let ids = [backend.load_matrix(matrix)?];
    run(backend, Op::Matmul(Matmul::new(input, &ids, output)), output)
}

fn product_with_minimums(backend: &mut WgpuBackend) -> Result<Rows> {
    multiply(backend, &Matrix::random(DType::Q4_K, 77, 512, 0)?)
}

fn products_with_blocks_of_two_groups(backend: &mut WgpuBackend) -> Result<Rows> {
    let mut rows = Rows::new();
    for dtype in [DType::Q2_0, DType::NVFP4] {
        rows.extend(multiply(backend, &Matrix::random(dtype, 77, 320, 0)?)?);
    }
    Ok(rows)
}

/// An odd number of groups, and weights of about 2^40 or 2^-40.
fn products_with_weights_beyond_halves(backend: &mut WgpuBackend) -> Result<Rows> {
    let mut rows = Rows::new();
    for exponent in [128 + 40, 128 - 40] {
        let mut bytes = Matrix::random(DType::MXFP4, 72, 96, 0)?.to_row_bytes();
        for (index, block) in bytes.chunks_mut(DType::MXFP4.block_bytes()).enumerate() {
            block[0] = exponent + (index % 5) as u8;
        }
        rows.extend(multiply(backend, &Matrix::new(DType::MXFP4, 72, 96, Layout::Rows, HostBytes::copy_of(&bytes)?)?)?);
    }
    Ok(rows)
}

/// One expert has more than a batch of visits, and two have a few. The down matrices are floats, so that no rounding
/// to 8 bits magnifies the difference.
fn routed_products(backend: &mut WgpuBackend) -> Result<Rows> {
    let hidden = 96;
    let width = 64;
    let mut experts = Vec::new();
    for seed in 0..3 {
        let gate = Matrix::random(DType::Q8_0, width, hidden, seed)?;
        let up = Matrix::random(DType::Q8_0, width, hidden, seed + 3)?;
        experts.push([gate, up, Matrix::random(DType::F32, hidden, width, seed)?]);
    }
    let store = ExpertStore::new(experts)?;
    let pool = backend.load_experts(&store)?;
    let input = put(backend, 41, hidden, noise)?;
    let second_expert = |token: usize| if token.is_multiple_of(5) { 1.0 } else { 2.0 };
    let routing = put(backend, input.rows, 4, |token, column| [0.0, second_expert(token), 0.6, 0.4][column])?;
    let output = put(backend, input.rows, hidden, |_, _| 0.0)?;
    run(backend, Op::Experts(Experts::new(pool, store.shape(), input, routing, output, 1.0)), output)
}

/// Two batches, the second of them split. Keys grow with their position, so scores pass the largest half's logarithm
/// again and again. Before that the cache is filled with keys and values that are too large for halves.
fn attend(backend: &mut WgpuBackend, shape: KvCache, has_sinks: bool) -> Result<Rows> {
    let tokens = shape.context;
    let state = backend.create_state(&State::KvCache(shape))?;
    let output = put(backend, tokens, shape.heads * shape.head_dim, |_, _| 0.0)?;
    let sinks = put(backend, 1, shape.heads, |_, head| 8.0 * noise(0, head))?;
    // Quarter turns, which keep the queries exact in halves.
    let rotation = put(backend, tokens, 16, |token, column| f32::from((token % 2 == 0) == (column < 8)))?;
    let key_columns = shape.heads * shape.head_dim..(shape.heads + shape.kv_heads) * shape.head_dim;
    let growth = |token: usize, column| if key_columns.contains(&column) { 1.0 + (token / 4) as f32 } else { 1.0 };
    let qkv = put(backend, tokens, shape.qkv_width(), |token, column| growth(token, column) * noise(token, column))?;
    let too_large = put(backend, tokens, shape.qkv_width(), |_, _| 1e6)?;

    let mut batch = |qkv: View, tokens: std::ops::Range<usize>| {
        let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(tokens.clone()));
        let mut op = Attention::new(qkv, rotation, RopePairs::Halves, state, tokens.start, 0.5, output);
        op.sinks = has_sinks.then_some(sinks);
        run(backend, Op::Attention(op), output)
    };
    batch(too_large, 0..tokens)?;
    Ok([batch(qkv, 0..50)?, batch(qkv, 50..tokens - 3)?].concat())
}

fn attention_with_groups_that_straddle_workgroups(backend: &mut WgpuBackend) -> Result<Rows> {
    attend(backend, KvCache::new(6, 2, 64, 110), false)
}

fn attention_with_a_window_and_sinks(backend: &mut WgpuBackend) -> Result<Rows> {
    let mut shape = KvCache::new(2, 1, 32, 170);
    shape.window = Some(45);
    attend(backend, shape, true)
}

fn attention_with_the_widest_heads(backend: &mut WgpuBackend) -> Result<Rows> {
    attend(backend, KvCache::new(2, 1, 256, 90), false)
}

fn attention_with_quantised_values(backend: &mut WgpuBackend) -> Result<Rows> {
    let mut shape = KvCache::new(2, 2, 96, 100);
    shape.value_type = DType::Q8_0;
    attend(backend, shape, true)
}

fn attention_with_heads_of_two_slabs(backend: &mut WgpuBackend) -> Result<Rows> {
    attend(backend, KvCache::new(3, 1, 320, 90), true)
}

fn attention_round_a_ring_of_nibbles(backend: &mut WgpuBackend) -> Result<Rows> {
    let batch = 50;
    let mut shape = KvCache::new(2, 1, 32, 4 * batch);
    shape.window = Some(45);
    shape.ring = Some(KvCache::ring_for(45, batch));
    shape.value_type = DType::Q4_0;
    let state = backend.create_state(&State::KvCache(shape))?;
    let output = put(backend, batch, shape.heads * shape.head_dim, |_, _| 0.0)?;
    let mut rows = Rows::new();
    for first in (0..shape.context).step_by(batch) {
        let qkv = put(backend, batch, shape.qkv_width(), |token, column| noise(first + token, column))?;
        let op = Attention::new(qkv, qkv.slice_columns(0..0), RopePairs::Halves, state, first, 0.5, output);
        rows.extend(run(backend, Op::Attention(op), output)?);
    }
    Ok(rows)
}

fn sparse_latent(heads: usize, head_dim: usize, context: usize) -> KvCache {
    let mut shape = KvCache::new(heads, 1, head_dim, context);
    shape.latent = Some(head_dim);
    shape.values_in_keys = true;
    shape.sparse = true;
    shape
}

/// A token's heads fill one workgroup and a part of another. Its pools make one block, and its own another.
fn sparse_attention_on_one_wide_latent(backend: &mut WgpuBackend) -> Result<Rows> {
    let shape = sparse_latent(40, 512, 77);
    let state = backend.create_state(&State::KvCache(shape))?;
    let qkv = put(backend, shape.context, shape.qkv_width(), noise)?;
    let output = put(backend, shape.context, shape.heads * shape.head_dim, |_, _| 0.0)?;
    let chosen = put(backend, shape.context, 16, |token, nth| (nth + usize::from(nth >= token % 16)) as f32)?;
    let mut rows = Rows::new();
    // The long batch is only there to fill the cache, so each of its tokens sees one pool.
    for (tokens, budget) in [(3..72, 1), (72..73, 16), (73..77, 16)] {
        let [qkv, output, chosen] = [qkv, output, chosen].map(|view| view.slice_rows(tokens.clone()));
        let op = Attention::new(qkv, qkv.slice_columns(0..0), RopePairs::Halves, state, tokens.start, 0.25, output);
        let sparse = SparseAttention::new(op, chosen.slice_columns(0..budget), 4);
        rows.extend(run(backend, Op::SparseAttention(sparse), output)?);
    }
    Ok(rows)
}

/// One for each kernel.
const FEW_CASES: &[Case] = &[products_with_weights_beyond_halves, attention_with_groups_that_straddle_workgroups];

#[test]
#[ignore = "needs an adapter with cooperative matrices"]
fn real_matrices_agree_with_the_plain_kernels() -> Result<()> {
    let more_cases: &[Case] = &[
        product_with_minimums,
        products_with_blocks_of_two_groups,
        routed_products,
        attention_with_a_window_and_sinks,
        attention_with_the_widest_heads,
        attention_with_quantised_values,
        attention_round_a_ring_of_nibbles,
        sparse_attention_on_one_wide_latent,
    ];
    assert_agrees(|offered| offered, &[FEW_CASES, more_cases].concat())
}

#[test]
#[ignore = "needs an adapter with cooperative matrices"]
fn real_matrices_pass_the_check_at_opening() -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let backend = plugin.open(&device, &OpenOptions::default())?;
        assert!(backend.device().name.ends_with(", matrices"), "{}", backend.device().name);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter with cooperative matrices"]
fn real_matrices_agree_when_built_as_for_metal() -> Result<()> {
    let as_for_metal = |offered: Features| {
        let matrices = offered.matrices.map(|matrices| Matrices { loading: Loading::Scalars, ..matrices });
        Features { matrices, int8: false, ..offered }
    };
    assert_agrees(as_for_metal, FEW_CASES)
}

#[test]
#[ignore = "needs an adapter with cooperative matrices"]
fn real_matrices_agree_when_built_for_subgroups_of_any_size() -> Result<()> {
    let as_for_amd = |offered: Features| {
        let matrices = offered.matrices.map(|matrices| Matrices { widest_subgroup: 64, ..matrices });
        Features { matrices, ..offered }
    };
    assert_agrees(as_for_amd, &[products_with_weights_beyond_halves])
}

#[test]
#[ignore = "slow to compile"]
fn emulated_matrices_of_sixteen_agree_at_every_subgroup_size() -> Result<()> {
    // NVIDIA's subgroups have 32 threads. AMD's may have 64, and the driver may choose 32.
    for (widest_subgroup, subgroup) in [(32, 32), (64, 64), (64, 32)] {
        let matrices = Some(Matrices { side: 16, widest_subgroup, loading: Loading::Emulated { subgroup } });
        assert_agrees(|offered| Features { matrices, ..offered }, FEW_CASES)?;
    }
    Ok(())
}

/// With a side of 16, two workers share each strip of a slab.
#[test]
#[ignore = "slow to compile"]
fn emulated_matrices_of_sixteen_agree_on_heads_of_two_slabs() -> Result<()> {
    let matrices = Some(Matrices { side: 16, widest_subgroup: 32, loading: Loading::Emulated { subgroup: 32 } });
    assert_agrees(|offered| Features { matrices, ..offered }, &[attention_with_heads_of_two_slabs])
}

/// Each kernel at its largest, and attention in each of its forms.
pub(in crate::kernels) fn largest_kernels(matrices: Matrices) -> [Kernel; 6] {
    let attention = |shape: KvCache| {
        let heads = Heads::from(&shape);
        Kernel::Attention(AttentionKernel::AttendOnMatrices { heads, matrices, is_sparse: shape.sparse })
    };
    let mut wide = KvCache::new(16, 2, 512, 1);
    wide.key_type = DType::Q4_0;
    wide.value_type = DType::Q4_0;
    [
        attention(KvCache::new(16, 2, 256, 1)),
        attention(wide),
        attention(sparse_latent(64, 512, 1)),
        Kernel::Dense(Product::Tiled, DType::Q6_K),
        Kernel::Routed(Product::Tiled, DType::IQ3_S),
        Kernel::Listed(Product::Tiled, DType::Q4_K),
    ]
}

fn largest_sources(matrices: Matrices) -> [String; 6] {
    let int8 = matrices.loading == Loading::Vectors;
    let features = Features { subgroups: true, f16: true, int8, matrices: Some(matrices) };
    largest_kernels(matrices).map(|kernel| kernel.source(features))
}

#[test]
fn the_kernels_for_real_gpus_are_valid_and_fit_their_workgroup_memory() {
    for matrices in [
        Matrices { side: 16, widest_subgroup: 32, loading: Loading::Vectors },
        Matrices { side: 16, widest_subgroup: 64, loading: Loading::Vectors },
        Matrices { side: 8, widest_subgroup: 32, loading: Loading::Scalars },
    ] {
        for source in largest_sources(matrices) {
            assert!(source.contains("coopMultiplyAdd"));
            let module = naga::front::wgsl::parse_str(&source);
            let module = module.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
            let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
            info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));

            let shared = module.global_variables.iter().filter(|(_, global)| global.space == AddressSpace::WorkGroup);
            let sizes = shared.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()));
            let bytes: u32 = sizes.map(|size| size.next_multiple_of(16)).sum();
            assert!(bytes <= Matrices::WORKGROUP_BYTES, "{bytes} bytes with {matrices:?}");
        }
    }
}

/// Whether a shader's SPIR-V declares any capability that has to do with subgroups.
fn declares_subgroups(source: &str) -> bool {
    let module = naga::front::wgsl::parse_str(source).unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let mut writer = spv::Writer::new(&spv::Options { lang_version: (1, 6), ..Default::default() }).unwrap();
    writer.write(&module, &info, None, &None, &mut Vec::new()).unwrap();
    let declared = format!("{:?}", writer.get_capabilities_used());
    assert!(declared.contains("CooperativeMatrixKHR"), "{declared}");
    declared.contains("GroupNonUniform") || declared.contains("Subgroup")
}

/// `main_fixed.wgsl` says why.
#[test]
fn the_kernels_for_nvidia_declare_no_subgroup_capability() {
    let nvidia = Matrices { side: 16, widest_subgroup: 32, loading: Loading::Vectors };
    for source in largest_sources(nvidia) {
        assert!(!declares_subgroups(&source));
    }
    let [attention_for_amd, ..] = largest_sources(Matrices { widest_subgroup: 64, ..nvidia });
    assert!(declares_subgroups(&attention_for_amd));
}
