//! Launching a kernel, with caches that build a pipeline or a bind group only once.

use std::collections::HashMap;

use hotseat_backend_api::Result;

use crate::kernels::Kernel;
use crate::recorder::Recorder;

/// One launch. Buffers are bound in order, those that are read and then those that are written.
pub(crate) struct Dispatch<'a, Params: ?Sized> {
    pub(crate) kernel: Kernel,
    pub(crate) reads: &'a [&'a wgpu::Buffer],
    pub(crate) writes: &'a [&'a wgpu::Buffer],
    /// The shader's `Params`: a `#[repr(C)]` struct with the same fields.
    pub(crate) params: &'a Params,
    pub(crate) groups: [usize; 3],
}

impl<'a, Params: ?Sized> Dispatch<'a, Params> {
    /// The same launch, with its parameters as the bytes that the shader reads.
    pub(crate) fn with_bytes(&self, params: &'a [u8]) -> Dispatch<'a, [u8]> {
        Dispatch { kernel: self.kernel, reads: self.reads, writes: self.writes, params, groups: self.groups }
    }
}

/// The storage buffers that every adapter allows a kernel.
pub(crate) const MOST_BINDINGS: usize = 8;

struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    bind_groups: HashMap<[Option<wgpu::Buffer>; MOST_BINDINGS], wgpu::BindGroup>,
}

impl Pipeline {
    #[expect(unsafe_code)]
    fn new(recorder: &Recorder, dispatch: &Dispatch<[u8]>) -> Self {
        let device = &recorder.gpu.device;
        let label = format!("{:?}", dispatch.kernel);
        let label = Some(label.as_str());
        let source = dispatch.kernel.source(recorder.gpu.features);
        #[cfg(test)]
        let source = recorder.faults.miscompile.unwrap_or(std::convert::identity)(source);
        let source = wgpu::ShaderSource::Wgsl(source.into());
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        // SAFETY: only the guard against endless loops is off, because it keeps drivers from unrolling. Every loop in
        // these shaders counts up to a bound.
        let module =
            unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
        let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: binding < dispatch.reads.len() },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..dispatch.reads.len() + dispatch.writes.len()).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: dispatch.params.len() as u32,
            })),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Self { pipeline, layout, bind_groups: HashMap::new() }
    }
}

#[derive(Default)]
pub(crate) struct Pipelines(HashMap<Kernel, Pipeline>);

impl Pipelines {
    pub(crate) fn dispatch(&mut self, recorder: &mut Recorder, dispatch: &Dispatch<[u8]>) -> Result<()> {
        let device = &recorder.gpu.device;
        let Pipeline { pipeline, layout, bind_groups } =
            self.0.entry(dispatch.kernel).or_insert_with(|| Pipeline::new(recorder, dispatch));
        let mut buffers = dispatch.reads.iter().chain(dispatch.writes).map(|&buffer| buffer.clone());
        let bind_group = bind_groups.entry(std::array::from_fn(|_| buffers.next())).or_insert_with_key(|buffers| {
            let bound = (0..).zip(buffers.iter().flatten());
            let entries: Vec<_> = bound
                .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
                .collect();
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        recorder.gpu.check()?;

        let [x, y, z] = dispatch.groups.map(|groups| groups as u32);
        let pass = recorder.pass();
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &*bind_group, &[]);
        pass.set_immediates(0, dispatch.params);
        pass.dispatch_workgroups(x, y, z);
        recorder.count_dispatch()
    }

    /// Drops the bind groups that would keep a freed or replaced buffer alive.
    pub(crate) fn forget(&mut self, buffer: &wgpu::Buffer) {
        for pipeline in self.0.values_mut() {
            pipeline.bind_groups.retain(|buffers, _| !buffers.iter().flatten().any(|bound| bound == buffer));
        }
    }
}
