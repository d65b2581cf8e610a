//! The offloaded, cached expert layer on its own, for a model that is written in candle.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::quantized::QTensor;
use candle_core::{Module, Tensor};
use hotseat_backend_api::{DType, ExpertShape, ExpertStore, HostBytes, Layout, Matrix, MatrixId, Op, PoolId, op};
use hotseat_cache_policies::PolicyChoice;

use crate::buffers::BufferSizes;
use crate::device::Device;
use crate::model::Stage;
use crate::network::Phase;
use crate::offload::{Job, Offload};
use crate::plan::{HOST, LayerOutline, Outline};
use crate::poison::{Poison, contain};
use crate::routing::Routing;
use crate::{Counters, Error, Options, Plan, Plugins, Result};

/// One layer's router and experts.
#[derive(Clone, Debug)]
pub struct ExpertWeights {
    router: Matrix,
    experts: ExpertStore,
}

fn matrix(tensor: &QTensor, rank: usize) -> Result<Matrix> {
    let (dims, name) = (tensor.shape().dims(), format!("{:?}", tensor.dtype()));
    let dtype = DType::ALL.iter().find(|dtype| dtype.to_string().replace("_K", "K") == name);
    let (Some(&dtype), true, [outer @ .., cols]) = (dtype, dims.len() == rank, dims) else {
        return Err(Error::Unsupported(format!(
            "a tensor of {dims:?} in {name} was given for {rank} dimensions of a weight type"
        )));
    };
    Ok(Matrix::new(dtype, outer.iter().product(), *cols, Layout::Rows, HostBytes::copy_of(&tensor.data()?)?)?)
}

impl ExpertWeights {
    /// Copies a router of `[experts, hidden]`, gates and ups of `[experts, width, hidden]`, and downs of
    /// `[experts, hidden, width]`. Floats are given as a `QTensor` of their own type.
    pub fn new(router: &QTensor, gate: &QTensor, up: &QTensor, down: &QTensor) -> Result<Self> {
        let (router, stacks) = (matrix(router, 2)?, [matrix(gate, 3)?, matrix(up, 3)?, matrix(down, 3)?]);
        if [gate, up, down].iter().any(|stack| stack.shape().dims()[0] != router.rows())
            || stacks[0].cols() != router.cols()
        {
            return Err(Error::Unsupported("the router and the experts differ in number or width".into()));
        }
        let expert = |at: usize| {
            let [gate, up, down] = stacks
                .each_ref()
                .map(|all| all.slice_rows(at * all.rows() / router.rows()..(at + 1) * all.rows() / router.rows()));
            Ok([gate?, up?, down?])
        };
        let experts = ExpertStore::new((0..router.rows()).map(expert).collect::<Result<_>>()?)?.to_tiled()?;
        Ok(Self { router: router.to_tiled()?, experts })
    }
}

/// `Σ weight × down(silu(gate(x)) × up(x))` over each token's top k experts, whose weights are a softmax among
/// themselves. The experts stay in RAM, and layers that were loaded together share one cache on the GPU.
///
/// An input of one token is a decode step, which the cache reacts to; a new token begins at the first layer.
///
/// ```
/// use candle_core::quantized::{GgmlDType, QTensor};
/// use candle_core::{Device, Module, Tensor};
/// use hotseat_runner::{ExpertLayer, ExpertWeights, Options, Plugins};
///
/// let random = |shape: &[usize]| QTensor::quantize(&Tensor::randn(0f32, 0.1, shape, &Device::Cpu)?, GgmlDType::Q8_0);
/// let [gate, up, down] = [random(&[8, 32, 64])?, random(&[8, 32, 64])?, random(&[8, 64, 32])?];
/// let weights = ExpertWeights::new(&random(&[8, 64])?, &gate, &up, &down)?;
///
/// let layers = ExpertLayer::load(&[weights], 2, &Plugins::new(hotseat_backend_cpu::CpuPlugin), &Options::default())?;
/// let input = Tensor::randn(0f32, 1.0, (1, 5, 64), &Device::Cpu)?;
/// assert_eq!(layers[0].forward(&input)?.dims(), [1, 5, 64]);
/// # Ok::<(), hotseat_runner::Error>(())
/// ```
#[derive(Clone)]
pub struct ExpertLayer {
    index: usize,
    shared: Arc<Mutex<(Stack, Poison)>>,
}

struct Stack {
    // Before the devices, so that the uploader stops before they close.
    offload: Offload,
    devices: Vec<Device>,
    plan: Plan,
    routing: Routing,
    layers: Vec<(MatrixId, PoolId, ExpertShape)>,
    decoded: Counters,
}

impl ExpertLayer {
    /// Plans and loads a model's layers. Unless the options say otherwise, they take the best GPU's free memory,
    /// so load the rest of the model first. Of the options, those on attention, loading, shadows, a forced routing and
    /// interrupts concern a whole engine, and have no effect. After a policy's panic the layers must be loaded again.
    pub fn load(weights: &[ExpertWeights], top_k: usize, plugins: &Plugins, options: &Options) -> Result<Vec<Self>> {
        let (plan, backends) = crate::load::plan(outline(weights, top_k)?, plugins, options, false)?;
        let open = |backend| Device::new(backend, &plan.buffers, options.timeline.clone());
        let mut devices = backends.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        let (mut layers, mut stores) = (Vec::new(), Vec::new());
        for (ExpertWeights { router, experts }, place) in weights.iter().zip(&plan.layout.placement.layers) {
            layers.push((
                devices[place.device].load_matrix(router)?,
                devices[place.experts].backend.load_experts(experts)?,
                experts.shape(),
            ));
            stores.push((place.experts == HOST).then(|| experts.clone()));
        }
        let offload = contain(|| Offload::new(&plan, &mut devices, stores, &options.live_policy()?, options))?;
        let routing = Routing::new(plan.micro_batch(), plan.cache().shape().clone());
        let shared = Arc::new(Mutex::new((
            Stack { offload, devices, plan, routing, layers, decoded: Counters::default() },
            Poison::default(),
        )));
        Ok((0..weights.len()).map(|index| Self { index, shared: Arc::clone(&shared) }).collect())
    }

    fn lock(&self) -> MutexGuard<'_, (Stack, Poison)> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is where, for all the layers.
    pub fn plan(&self) -> Plan {
        self.lock().0.plan.clone()
    }

    /// The cache's counters over decode steps, for all the layers.
    pub fn counters(&self) -> Counters {
        self.lock().0.decoded
    }

    /// Swaps the cache's policy, and keeps its contents.
    pub fn set_policy(&self, policy: &PolicyChoice) -> Result<()> {
        self.lock().0.offload.set_policy(policy)
    }
}

fn outline(weights: &[ExpertWeights], top_k: usize) -> Result<Outline> {
    let sizes = |layer: &ExpertWeights| (layer.router.rows(), layer.router.cols());
    let agrees = |&(experts, hidden): &_| {
        weights.iter().all(|layer| sizes(layer) == (experts, hidden))
            && (1..=experts).contains(&top_k)
            && experts <= u16::MAX.into()
    };
    let Some((experts, hidden)) = weights.first().map(sizes).filter(agrees) else {
        return Err(Error::Options(format!(
            "there must be layers, all of one width and with as many experts, and at least the {top_k} that a token uses"
        )));
    };
    let layer = |layer: &ExpertWeights| {
        let mut outline = LayerOutline::of_experts(layer.experts.shape());
        outline.dense.bytes = layer.router.tiled_bytes() as u64;
        outline
    };
    let width = weights.iter().map(|layer| layer.experts.shape().width).fold(0, usize::max);
    let (layers, buffers) =
        (weights.iter().map(layer).collect(), BufferSizes::plain(hidden, experts, width, weights.len(), top_k));
    Ok(Outline {
        name: "expert layers".into(),
        layers,
        output: Default::default(),
        experts,
        top_k,
        embedding_bytes: 0,
        is_tied: false,
        is_in_ram: true,
        trained_context: usize::MAX,
        buffers,
    })
}

impl Stack {
    fn run(&mut self, layer: usize, input: &[f32]) -> Result<Vec<f32>> {
        let (place, (router, pool, shape)) = (self.plan.layout.placement.layers[layer], self.layers[layer]);
        let phase = if input.len() == shape.hidden { Phase::Decode } else { Phase::Prefill };
        if (phase, layer) == (Phase::Decode, 0) {
            self.offload.govern();
            self.offload.cache.begin_token(None);
            self.decoded.tokens += 1;
        }
        let (mut output, mut rows) = (Vec::with_capacity(input.len()), Vec::new());
        for batch in input.chunks(self.plan.micro_batch() * shape.hidden) {
            let (tokens, device) = (&(0..batch.len() / shape.hidden), &mut self.devices[place.device]);
            let stages = device.stages(tokens);
            let logits = stages.view(Stage::Projected.first(self.plan.outline.experts));
            device.write(stages.normed, batch)?;
            device.write(stages.residual, &vec![0.0; batch.len()])?;
            device.run(Op::Matmul(op::Matmul::new(stages.normed, &[router], logits)))?;
            device.run(Op::Route(op::Route::new(logits, device.routing(layer, tokens), true)))?;
            let job = Job { layer, place, phase, tokens, shape, pool, scale: 1.0 };
            self.offload.run(&job, &mut self.devices, &mut self.routing, |_| Ok(()))?;
            self.devices[place.device].read(&[stages.residual], &mut rows)?;
            output.append(&mut rows);
        }
        let counted = std::mem::take(&mut self.offload.counters);
        if phase == Phase::Decode {
            self.decoded += counted;
        }
        Ok(output)
    }
}

impl Module for ExpertLayer {
    /// Takes `[…, hidden]` of any float type, on any device, and returns the same.
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let (stack, poison) = &mut *self.lock();
        let hidden = stack.plan.buffers.hidden();
        if input.dims().last() != Some(&hidden) {
            candle_core::bail!("an expert layer of width {hidden} was given {:?}", input.dims());
        }
        let values = input.to_dtype(candle_core::DType::F32)?.flatten_all()?.to_vec1()?;
        let output = poison.guard(|| stack.run(self.index, &values)).map_err(candle_core::Error::wrap)?;
        Tensor::from_vec(output, input.shape(), input.device())?.to_dtype(input.dtype())
    }
}
