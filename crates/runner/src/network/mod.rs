//! A loaded model, and its forward pass.

mod load;

use std::ops::Range;

use hotseat_backend_api::op::{self, RopePairs};
use hotseat_backend_api::{ExpertShape, Matrix, MatrixId, Op, PoolId, StateId, View};
use hotseat_checkpoint::Config;

use crate::device::Device;
use crate::offload::{Job, Offload};
use crate::plan::Place;
use crate::routing::Routing;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Touches every kernel and buffer, and is neither counted nor shown to the policy.
    WarmUp,
    Prefill,
    /// One token, which the cache reacts to.
    Decode,
}

/// One micro-batch.
pub(crate) struct Step<'a> {
    pub(crate) phase: Phase,
    pub(crate) tokens: &'a [u32],
    pub(crate) position: usize,
    /// The tokens whose last layer is needed. After its attention, no other token depends on it.
    pub(crate) finished: Range<usize>,
    /// Whether the routing is already set, and overrules the routers.
    pub(crate) forced: bool,
}

pub(crate) struct Network {
    pub(crate) config: Config,
    pub(crate) devices: Vec<Device>,
    /// What the last step's routers chose, in the layers that may be cached.
    pub(crate) routing: Routing,
    embedding: Matrix,
    frequencies: Vec<f64>,
    layers: Vec<Layer>,
    output_device: usize,
    output_norm: Norm,
    output: [MatrixId; 1],
    staged: Vec<f32>,
}

struct Layer {
    place: Place,
    attention_norm: Norm,
    attention: Attention,
    ffn_norm: Norm,
    ffn: Ffn,
}

struct Norm {
    columns: Range<usize>,
    span: usize,
    weight: View,
}

struct Attention {
    qkv: Vec<MatrixId>,
    qk_norms: Vec<Norm>,
    pairs: RopePairs,
    state: StateId,
    output: Vec<MatrixId>,
}

enum Ffn {
    Dense { width: usize, gate_up: Vec<MatrixId>, down: Vec<MatrixId> },
    Routed(Routed),
}

struct Routed {
    router: Vec<MatrixId>,
    normalise: bool,
    shape: ExpertShape,
    /// On the device where the experts live.
    pool: PoolId,
}

impl Norm {
    fn op(&self, input: View, output: View, config: &Config) -> Op<'static> {
        let [input, output] = [input, output].map(|view| view.slice_columns(self.columns.clone()));
        Op::RmsNorm(op::RmsNorm::new(input, self.weight, output, self.span, config.norm_epsilon))
    }
}

impl Layer {
    /// Every token's keys and values are stored, but only `kept` tokens go on.
    fn attend(&self, device: &mut Device, config: &Config, step: &Step, kept: &Range<usize>) -> Result<()> {
        let (all, attention) = (device.stages(&(0..step.tokens.len())), &self.attention);
        device.run(self.attention_norm.op(all.residual, all.normed, config))?;
        device.run(Op::Matmul(op::Matmul::new(all.normed, &attention.qkv, all.qkv)))?;
        attention.qk_norms.iter().try_for_each(|norm| device.run(norm.op(all.qkv, all.qkv, config)))?;
        let (pairs, scale) = (attention.pairs, config.attention_scale);
        device.run(Op::Attention(op::Attention::new(
            all.qkv,
            all.rotation,
            pairs,
            attention.state,
            step.position,
            scale,
            all.attended,
        )))?;
        if kept.is_empty() {
            return Ok(());
        }
        let kept = device.stages(kept);
        device.run(add_to_residual(kept.attended, &attention.output, kept.residual, config))?;
        device.run(self.ffn_norm.op(kept.residual, kept.normed, config))
    }
}

fn add_to_residual<'a>(input: View, weights: &'a [MatrixId], residual: View, config: &Config) -> Op<'a> {
    Op::Matmul(op::Matmul::new(input, weights, residual).scaled(config.residual_scale).accumulating())
}

impl Network {
    pub(crate) fn vocabulary(&self) -> usize {
        self.embedding.rows()
    }

    /// Queues every layer. The finished tokens' residual stream ends on the output's device.
    pub(crate) fn forward(&mut self, step: &Step, offload: &mut Offload) -> Result<()> {
        let all = 0..step.tokens.len();
        let mut at = self.layers[0].place.device;
        self.embed(step, at)?;
        self.write_rotation(step)?;
        for index in 0..self.layers.len() {
            at = self.move_residual(at, self.layers[index].place.device, &all)?;
            let kept = if index + 1 == self.layers.len() { &step.finished } else { &all };
            self.layers[index].attend(&mut self.devices[at], &self.config, step, kept)?;
            if kept.is_empty() {
                return Ok(self.devices[at].backend.submit()?);
            }
            self.feed_forward(index, step, kept, offload)?;
        }
        self.move_residual(at, self.output_device, &step.finished).map(drop)
    }

    fn feed_forward(&mut self, index: usize, step: &Step, tokens: &Range<usize>, offload: &mut Offload) -> Result<()> {
        let (Layer { place, ffn, .. }, config) = (&self.layers[index], &self.config);
        let device = &mut self.devices[place.device];
        let stages = device.stages(tokens);
        match ffn {
            Ffn::Dense { width, gate_up, down } => {
                let (both, gated) = (stages.gate_up.slice_columns(0..2 * width), stages.gated.slice_columns(0..*width));
                device.run(Op::Matmul(op::Matmul::new(stages.normed, gate_up, both)))?;
                device.run(Op::Gate(op::Gate::new(both, gated)))?;
                device.run(add_to_residual(gated, down, stages.residual, config))
            }
            &Ffn::Routed(Routed { ref router, normalise, shape, pool }) => {
                device.run(Op::Matmul(op::Matmul::new(stages.normed, router, stages.router_logits)))?;
                device.run(Op::Route(op::Route::new(
                    stages.router_logits,
                    device.routing(index, tokens),
                    normalise,
                )))?;
                if step.forced {
                    self.staged.splice(.., self.routing.rows(index, tokens));
                    device.write(device.routing(index, tokens), &self.staged)?;
                }
                let phase = step.phase;
                let job = Job { layer: index, place: *place, phase, tokens, shape, pool, scale: config.residual_scale };
                offload.run(&job, &mut self.devices, &mut self.routing)
            }
        }
    }

    /// Fetches the routing of the layers that the step did not need to read, with one wait for each device.
    pub(crate) fn complete_routing(&mut self, tokens: &Range<usize>) -> Result<()> {
        for (index, device) in self.devices.iter_mut().enumerate() {
            let layers: Vec<usize> =
                self.routing.unread_layers().filter(|&layer| self.layers[layer].place.device == index).collect();
            let views: Vec<View> = layers.iter().map(|&layer| device.routing(layer, tokens)).collect();
            let Some(floats) = views.first().map(|view| view.floats()) else { continue };
            device.read(&views, &mut self.staged)?;
            layers
                .iter()
                .zip(self.staged.chunks(floats))
                .try_for_each(|(&layer, rows)| self.routing.set(layer, tokens, rows))?;
        }
        Ok(())
    }

    /// The logits of some finished tokens, at most as many as the logits' buffer has rows.
    pub(crate) fn logits(&mut self, tokens: &Range<usize>) -> Result<Vec<f32>> {
        let device = &mut self.devices[self.output_device];
        let (stages, output) = (device.stages(tokens), device.logits.slice_rows(0..tokens.len()));
        device.run(self.output_norm.op(stages.residual, stages.normed, &self.config))?;
        device.run(Op::Matmul(
            op::Matmul::new(stages.normed, &self.output, output).scaled(self.config.logit_divisor.recip()),
        ))?;
        let mut logits = Vec::new();
        device.read(&[output], &mut logits)?;
        // Without an early exit, so that it is vectorised.
        if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            Ok(logits)
        } else {
            Err(Error::NotFinite)
        }
    }

    fn embed(&mut self, step: &Step, device: usize) -> Result<()> {
        self.staged.resize(step.tokens.len() * self.config.hidden, 0.0);
        for (&token, row) in step.tokens.iter().zip(self.staged.chunks_exact_mut(self.config.hidden)) {
            self.embedding.dequantize_row(token as usize, row);
            row.iter_mut().for_each(|value| *value *= self.config.embedding_scale);
        }
        let device = &mut self.devices[device];
        device.write(device.stages(&(0..step.tokens.len())).residual, &self.staged)
    }

    /// Angles are taken in double precision here, since a GPU's sine is poor far from zero.
    fn write_rotation(&mut self, step: &Step) -> Result<()> {
        let pairs = self.frequencies.len();
        self.staged.resize(step.tokens.len() * 2 * pairs, 0.0);
        for (position, row) in (step.position..).zip(self.staged.chunks_exact_mut(2 * pairs)) {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (cos as f32, sin as f32);
            }
        }
        for (index, device) in self.devices.iter_mut().enumerate() {
            if self.layers.iter().any(|layer| layer.place.device == index) {
                device.write(device.stages(&(0..step.tokens.len())).rotation, &self.staged)?;
            }
        }
        Ok(())
    }

    fn move_residual(&mut self, from: usize, to: usize, tokens: &Range<usize>) -> Result<usize> {
        if from != to {
            let [source, target] = [from, to].map(|device| self.devices[device].stages(tokens).residual);
            self.devices[from].read(&[source], &mut self.staged)?;
            self.devices[to].write(target, &self.staged)?;
        }
        Ok(to)
    }
}
