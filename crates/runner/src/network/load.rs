//! Putting a model's weights where the plan says.

use hotseat_backend_api::op::State;
use hotseat_backend_api::{ExpertStore, Matrix, MatrixId};

use super::{Attention, Ffn, Layer, Network, Norm, Routed};
use crate::device::Device;
use crate::model::{self, Model};
use crate::plan::{HOST, Place, Plan};
use crate::routing::Routing;
use crate::{Error, Options, Result};

struct Loader<'a> {
    devices: &'a mut [Device],
    plan: &'a Plan,
    options: &'a Options,
}

impl Network {
    /// Also returns the host's copy of each layer's experts, from which a cache is filled.
    pub(crate) fn load(
        model: Model,
        mut devices: Vec<Device>,
        plan: &Plan,
        options: &Options,
    ) -> Result<(Self, Vec<Option<ExpertStore>>)> {
        let mut loader = Loader { devices: &mut devices, plan, options };
        let layers =
            model.layers.into_iter().zip(&plan.placement.layers).map(|(layer, &place)| loader.layer(layer, place));
        let (layers, stores) = layers.collect::<Result<(Vec<_>, Vec<_>)>>()?;

        let last = plan.placement.output;
        let output_norm = loader.norm(last, model.output_norm)?;
        let output = loader.prepare(last, std::slice::from_ref(model.output.as_ref().unwrap_or(&model.embedding)))?;
        let output_id = devices[last].load_matrix(&output)?;
        // A tied embedding is looked up in the output's copy, so that the host does not hold it twice.
        let embedding = if model.output.is_none() && last == HOST { output } else { model.embedding };

        let config = model.config;
        let frequency = |pair| config.rope_base.powf(-2.0 * pair as f64 / config.rotated_dims as f64);
        let network = Self {
            frequencies: (0..config.rotated_dims / 2).map(frequency).collect(),
            routing: Routing::new(plan.buffers.micro_batch, plan.geometry.shape().clone()),
            staged: Vec::new(),
            output_device: last,
            output: [output_id],
            config,
            devices,
            embedding,
            layers,
            output_norm,
        };
        Ok((network, stores))
    }
}

impl Loader<'_> {
    fn layer(&mut self, layer: model::Layer, place: Place) -> Result<(Layer, Option<ExpertStore>)> {
        if self.options.interrupt.is_raised() {
            return Err(Error::Interrupted);
        }
        let (device, attention) = (place.device, layer.attention);
        let attention = Attention {
            qkv: self.matrices(device, &attention.qkv)?,
            qk_norms: attention.qk_norms.into_iter().map(|norm| self.norm(device, norm)).collect::<Result<_>>()?,
            pairs: attention.pairs,
            state: self.devices[device].backend.create_state(&State::KvCache(self.plan.kv))?,
            output: self.matrices(device, &[attention.output])?,
        };
        let (ffn, store) = match layer.ffn {
            model::Ffn::Dense([gate, up, down]) => {
                let width = gate.rows();
                (
                    Ffn::Dense {
                        width,
                        gate_up: self.matrices(device, &[gate, up])?,
                        down: self.matrices(device, &[down])?,
                    },
                    None,
                )
            }
            model::Ffn::Routed { router, normalise, experts } => {
                let experts = if self.tiles(place.experts) { experts.to_tiled()? } else { experts };
                self.lock(place.experts, &experts.matrices(0)[0])?;
                let pool = self.devices[place.experts].backend.load_experts(&experts)?;
                let routed =
                    Routed { router: self.matrices(device, &[router])?, normalise, shape: experts.shape(), pool };
                (Ffn::Routed(routed), (place.experts == HOST).then_some(experts))
            }
        };
        let (attention_norm, ffn_norm) = (self.norm(device, layer.attention_norm)?, self.norm(device, layer.ffn_norm)?);
        Ok((Layer { place, attention_norm, attention, ffn_norm, ffn }, store))
    }

    fn norm(&mut self, device: usize, norm: model::Norm) -> Result<Norm> {
        Ok(Norm { weight: self.devices[device].load_vector(&norm.weight)?, columns: norm.columns, span: norm.span })
    }

    /// What goes to a GPU passes through a tiled copy too, which lets go of the file's pages.
    fn tiles(&self, device: usize) -> bool {
        device != HOST || self.plan.repack
    }

    /// Matrices that multiply the same input. Neighbours of one type become one, and so one kernel launch.
    fn matrices(&mut self, device: usize, parts: &[Matrix]) -> Result<Vec<MatrixId>> {
        let tiles = self.tiles(device);
        let load = |stack| self.prepare(device, stack).and_then(|matrix| self.devices[device].load_matrix(&matrix));
        parts.chunk_by(|above, below| tiles && above.stacks_with(below)).map(load).collect()
    }

    fn prepare(&self, device: usize, stack: &[Matrix]) -> Result<Matrix> {
        let matrix = if self.tiles(device) { Matrix::stack_tiled(stack)? } else { stack[0].clone() };
        self.lock(device, &matrix).map(|()| matrix)
    }

    fn lock(&self, device: usize, matrix: &Matrix) -> Result<()> {
        if device != HOST || !self.options.lock_memory {
            return Ok(());
        }
        let refused =
            |error| format!("cannot lock the weights in RAM: {error}; raise `ulimit -l`, or leave out --mlock");
        matrix.bytes().lock().map_err(|error| Error::Options(refused(error)))
    }
}
