//! A loaded model, and its forward pass.

mod layer;
mod load;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use hotseat_backend_api::{Matrix, MatrixId, Op, View, op};
use hotseat_checkpoint::{Config, Rope};
use layer::{Layer, Routed};

pub(crate) use load::Loaded;

use crate::device::Device;
use crate::offload::{Job, Offload};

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
pub(crate) struct Batch<'a> {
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

    layers: Vec<Layer>,
    /// The runs of layers that share a device.
    stretches: Vec<Range<usize>>,
    output_device: usize,
    output_norm: View,
    output: [MatrixId; 1],
    staged: Vec<f32>,
}

impl Network {
    pub(crate) fn vocabulary(&self) -> usize {
        self.embedding.rows()
    }

    /// Queues every layer. The finished tokens' residual stream ends on the output's device.
    pub(crate) fn forward(&mut self, batch: &Batch, offload: &mut Offload) -> Result<()> {
        (0..self.stretches.len()).try_for_each(|stretch| self.run_stretch(stretch, batch, offload))?;
        let last = self.layers[self.layers.len() - 1].place.device;
        if batch.finished.is_empty() { Ok(()) } else { self.move_residual(last, self.output_device, &batch.finished) }
    }

    /// Gives each device its next batch as soon as the following device has taken the last, and counts the batches.
    pub(crate) fn pipeline<'a>(
        &mut self,
        batches: impl Iterator<Item = Batch<'a>>,
        offload: &mut Offload,
    ) -> Result<usize> {
        let (mut batches, mut count) = (batches.fuse(), 0);
        // A device has one set of buffers, so if it has two stretches only one batch may be under way.
        let devices: BTreeSet<usize> =
            self.stretches.iter().map(|layers| self.layers[layers.start].place.device).collect();
        if devices.len() < self.stretches.len() {
            return batches.try_fold(0, |count, batch| self.forward(&batch, offload).map(|()| count + 1));
        }
        let mut under_way: VecDeque<Option<Batch>> = self.stretches.iter().map(|_| None).collect();
        loop {
            count += usize::from(under_way.pop_back().flatten().is_some());
            under_way.push_front(batches.next());
            if under_way.iter().all(Option::is_none) {
                return Ok(count);
            }
            for (stretch, batch) in under_way.iter().enumerate().rev() {
                batch.iter().try_for_each(|batch| self.run_stretch(stretch, batch, offload))?;
            }
        }
    }

    fn run_stretch(&mut self, stretch: usize, batch: &Batch, offload: &mut Offload) -> Result<()> {
        let (layers, all) = (self.stretches[stretch].clone(), 0..batch.tokens.len());
        let at = self.layers[layers.start].place.device;
        match layers.start {
            0 => self.embed(batch, at)?,
            first => self.move_residual(self.layers[first - 1].place.device, at, &all)?,
        }
        self.write_rotation(batch, at)?;
        for index in layers {
            let kept = if index + 1 == self.layers.len() { &batch.finished } else { &all };
            let (layer, device) = (&self.layers[index], &mut self.devices[at]);
            layer.run(&layer.mixing, device, &all, batch.position)?;
            if !kept.is_empty() {
                layer.run(&layer.feeding, device, kept, batch.position)?;
                self.run_experts(index, batch, kept, offload)?;
            }
        }
        // Otherwise a read comes next, and submits.
        if batch.finished.is_empty() { Ok(self.devices[at].backend.submit()?) } else { Ok(()) }
    }

    fn run_experts(&mut self, index: usize, batch: &Batch, tokens: &Range<usize>, offload: &mut Offload) -> Result<()> {
        let layer = &self.layers[index];
        let Some(Routed { shape, pool, scale, ref beside }) = layer.routed else { return Ok(()) };
        if batch.forced {
            let device = &mut self.devices[layer.place.device];
            self.staged.splice(.., self.routing.rows(index, tokens));
            device.write(device.routing(index, tokens), &self.staged)?;
        }
        let job = Job { layer: index, place: layer.place, phase: batch.phase, tokens, shape, pool, scale };
        offload
            .run(&job, &mut self.devices, &mut self.routing, |device| layer.run(beside, device, tokens, batch.position))
    }

    /// Whether some layers cannot be rolled back without a snapshot.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| !layer.recurrent.is_empty())
    }

    /// Copies out every recurrent state. One at a time, so that no device needs room to stage them all.
    pub(crate) fn save_states(&mut self) -> Result<Vec<Vec<f32>>> {
        let mut states = Vec::new();
        for layer in &self.layers {
            for &view in &layer.recurrent {
                self.devices[layer.place.device].read(&[view], states.push_mut(Vec::new()))?;
            }
        }
        Ok(states)
    }

    pub(crate) fn restore_states(&mut self, states: &[Vec<f32>]) -> Result<()> {
        let views = self.layers.iter().flat_map(|layer| layer.recurrent.iter().map(|&view| (layer.place.device, view)));
        views.zip(states).try_for_each(|((device, view), state)| self.devices[device].write(view, state))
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
        let Config { hidden, norm_epsilon, .. } = self.config;
        device.run(Op::RmsNorm(op::RmsNorm::new(
            stages.residual,
            self.output_norm,
            stages.normed,
            hidden,
            norm_epsilon,
        )))?;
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

    fn embed(&mut self, batch: &Batch, device: usize) -> Result<()> {
        self.staged.resize(batch.tokens.len() * self.config.hidden, 0.0);
        for (&token, row) in batch.tokens.iter().zip(self.staged.chunks_exact_mut(self.config.hidden)) {
            self.embedding.dequantize_row(token as usize, row);
            row.iter_mut().for_each(|value| *value *= self.config.embedding_scale);
        }
        let device = &mut self.devices[device];
        device.write(device.stages(&(0..batch.tokens.len())).residual, &self.staged)
    }

    /// Angles are taken in double precision here, since a GPU's sine is poor far from zero.
    fn write_rotation(&mut self, batch: &Batch, device: usize) -> Result<()> {
        let Rope { frequencies, magnitude, .. } = &self.config.rope;
        let pairs = frequencies.len();
        self.staged.resize(batch.tokens.len() * 2 * pairs, 0.0);
        for (position, row) in (batch.position..).zip(self.staged.chunks_exact_mut(2 * pairs)) {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = ((magnitude * cos) as f32, (magnitude * sin) as f32);
            }
        }
        let device = &mut self.devices[device];
        device.write(device.stages(&(0..batch.tokens.len())).rotation, &self.staged)
    }

    fn move_residual(&mut self, from: usize, to: usize, tokens: &Range<usize>) -> Result<()> {
        if from != to {
            let [source, target] = [from, to].map(|device| self.devices[device].stages(tokens).residual);
            self.devices[from].read(&[source], &mut self.staged)?;
            self.devices[to].write(target, &self.staged)?;
        }
        Ok(())
    }
}
