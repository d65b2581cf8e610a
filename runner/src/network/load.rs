//! Putting a model's weights where the plan says.

use hotseat_backend_api::op::State;
use hotseat_backend_api::{ExpertStore, Matrix, MatrixId, View};

use super::{Layer, Network, Routed};
use crate::device::Device;
use crate::model::{self, Memory, Model, Weight};
use crate::plan::{HOST, Locking, Plan};
use crate::routing::Routing;
use crate::{Error, Options, Result};

struct Loader<'a> {
    devices: &'a mut [Device],
    plan: &'a Plan,
    options: &'a Options,
    /// Why the system refused to lock weights in RAM. After one refusal no more are tried.
    lock_error: Option<std::io::Error>,
}

pub(crate) struct Loaded {
    pub(crate) network: Network,
    /// The host's copy of each layer's experts, from which a cache is filled.
    pub(crate) stores: Vec<Option<ExpertStore>>,
    pub(crate) warning: Option<String>,
}

impl Network {
    pub(crate) fn load(model: Model, mut devices: Vec<Device>, plan: &Plan, options: &Options) -> Result<Loaded> {
        let mut loader = Loader { devices: &mut devices, plan, options, lock_error: None };
        let layers = model.layers.iter().enumerate().map(|(index, layer)| loader.layer(index, layer));
        let (layers, stores) = layers.collect::<Result<(Vec<_>, Vec<_>)>>()?;

        let last = plan.layout.placement.output;
        let output = loader.prepare(last, &[model.output().read()?])?;
        let embedding = if model.output.is_none() && (last == HOST || plan.repack) {
            // A tied embedding is looked up in the output's copy, so that the host does not hold it twice.
            loader.lock(HOST, &output);
            output.clone()
        } else {
            loader.prepare(HOST, &[model.embedding.read()?])?
        };
        let unforeseen = loader.lock_error.filter(|_| plan.locking != Locking::OverLimit);
        let warning = unforeseen.map(|error| {
            format!("--mlock could not lock the weights in RAM ({error}), so they stay unlocked; raise RLIMIT_MEMLOCK with `ulimit -l`, or leave out --mlock")
        });
        let (output_norm, output_id) =
            (devices[last].load_vector(&model.output_norm)?, devices[last].load_matrix(&output)?);
        let stretches = layers.chunk_by(|a, b| a.place.device == b.place.device);
        let network = Self {
            stretches: stretches.map(|layers| layers[0].index..layers[0].index + layers.len()).collect(),
            routing: Routing::new(plan.buffers.micro_batch, plan.layout.geometry.shape().clone()),
            staged: Vec::new(),
            output_device: last,
            output: [output_id],
            config: model.config,
            devices,
            embedding,
            layers,
            output_norm,
        };
        Ok(Loaded { network, stores, warning })
    }
}

impl Loader<'_> {
    fn layer(&mut self, index: usize, layer: &model::Layer) -> Result<(Layer, Option<ExpertStore>)> {
        if self.options.interrupt.is_raised() {
            return Err(Error::Interrupted);
        }
        let (place, mut steps) = (self.plan.layout.placement.layers[index], layer.steps.clone());
        let (mut routed, mut store) = (None, None);
        if let Some(model::Routed { experts, scale, after }) = &layer.routed {
            let experts = if self.tiles(place.experts) { experts.read()?.to_tiled()? } else { experts.read()? };
            self.lock(place.experts, &experts.matrices(0)[0]);
            let pool = self.devices[place.experts].backend.load_experts(&experts)?;
            routed = Some(Routed { shape: experts.shape(), pool, scale: *scale, beside: steps.split_off(*after) });
            store = (place.experts == HOST).then_some(experts);
        }
        let products =
            layer.products.iter().map(|weights| self.matrices(place.device, weights)).collect::<Result<_>>()?;

        let device = &mut self.devices[place.device];
        let vectors = layer.vectors.iter().map(|vector| device.load_vector(vector)).collect::<Result<_>>()?;
        let (mut cache, mut recurrent) = (None, Vec::new());
        match self.plan.outline.layers[index].memory {
            Memory::None => {}
            Memory::Kv(mut shape) => {
                shape.context = self.plan.context();
                cache = Some(device.backend.create_state(&State::KvCache(shape))?);
            }
            Memory::Recurrent(sizes) => {
                for floats in sizes {
                    recurrent.push(View::new(device.backend.create_buffer(floats)?, 1, floats));
                }
            }
        }
        let feeding = steps.split_off(layer.mixing);
        Ok((Layer { index, place, mixing: steps, feeding, routed, products, vectors, cache, recurrent }, store))
    }

    /// What goes to a GPU passes through a tiled copy too, which lets go of the file's pages.
    fn tiles(&self, device: usize) -> bool {
        device != HOST || self.plan.repack
    }

    /// Matrices that multiply the same input. Neighbours of one type become one, and so one kernel launch.
    fn matrices(&mut self, device: usize, weights: &[Weight]) -> Result<Vec<MatrixId>> {
        let (tiles, parts) = (self.tiles(device), weights.iter().map(Weight::read).collect::<Result<Vec<_>>>()?);
        let load = |stack| self.prepare(device, stack).and_then(|matrix| self.devices[device].load_matrix(&matrix));
        parts.chunk_by(|above, below| tiles && above.stacks_with(below)).map(load).collect()
    }

    fn prepare(&mut self, device: usize, stack: &[Matrix]) -> Result<Matrix> {
        let matrix = if self.tiles(device) { Matrix::stack_tiled(stack)? } else { stack[0].clone() };
        self.lock(device, &matrix);
        Ok(matrix)
    }

    fn lock(&mut self, device: usize, matrix: &Matrix) {
        if device == HOST && self.plan.locking != Locking::Off && self.lock_error.is_none() {
            self.lock_error = matrix.bytes().lock().err();
        }
    }
}
