//! Signals: what a run computes for policies and traces only on request, beyond the routing itself.
//!
//! `model/signals.rs` says how a layer makes them, `network/signals.rs` queues that behind the router, and they come to
//! the host in the same read as the routing. They are computed for decoded tokens only.

use std::ops::Range;

use hotseat_cache_policies::trace::Row;
use hotseat_cache_policies::{Input, ModelShape, PolicyChoice, PolicyKind};

use crate::{Error, Options, Plan, RamCacheSize, Result};

/// However few sequences are planned for, a step may decode this many tokens.
const LEAST_TOKENS: usize = 64;

/// Which of the two optional inputs of a policy are computed. By default neither is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signals {
    /// Every router score: see [`Input::Scores`].
    pub scores: bool,
    /// The next router, run a layer early: see [`Input::LookAhead`].
    pub look_ahead: bool,
}

impl Signals {
    /// Both.
    pub const ALL: Self = Self { scores: true, look_ahead: true };

    /// These, and any that a policy needs.
    #[must_use]
    pub fn with_needs_of(self, policy: &PolicyChoice) -> Self {
        Self {
            scores: self.scores || policy.kind().needs(Input::Scores),
            look_ahead: self.look_ahead || policy.kind().needs(Input::LookAhead),
        }
    }

    /// Whether a policy can run live where these are computed.
    pub fn suffice_for(self, kind: &PolicyKind) -> bool {
        let lacks = |input| kind.needs(input) && !self.provide(input);
        ![Input::Scores, Input::LookAhead, Input::Future].into_iter().any(lacks)
    }

    fn provide(self, input: Input) -> bool {
        match input {
            Input::Scores => self.scores,
            Input::LookAhead => self.look_ahead,
            _ => false,
        }
    }

    /// Refuses a policy that needs a signal beyond these.
    pub(crate) fn check(self, policy: &PolicyChoice) -> Result<()> {
        match Self::default().with_needs_of(policy).first_lacking(|input| self.provide(input)) {
            None => Ok(()),
            Some(name) => Err(Error::Options(format!(
                "cache policy `{}` needs the signal `{name}`, which this run does not compute; start it with `--signals {name}`, or with that policy",
                policy.name()
            ))),
        }
    }

    /// The name, as `--signals` spells it, of one of these that is not provided.
    pub(crate) fn first_lacking(self, is_provided: impl Fn(Input) -> bool) -> Option<&'static str> {
        if self.scores && !is_provided(Input::Scores) {
            Some("scores")
        } else if self.look_ahead && !is_provided(Input::LookAhead) {
            Some("look-ahead")
        } else {
            None
        }
    }
}

impl Options {
    /// Those that were asked for, and those that the policy, a shadow or a stated RAM cache's policy needs.
    pub(crate) fn needed_signals(&self) -> Result<Signals> {
        let live = self.live_policy()?;
        let signals = self.shadows.iter().chain([&live]).fold(self.signals, Signals::with_needs_of);
        if matches!(self.ram_cache, RamCacheSize::Bytes(_)) { self.with_ram_signals(signals) } else { Ok(signals) }
    }

    /// Adds those of the RAM cache's policy, but for any that a forced routing lacks and the policy can do without.
    pub(crate) fn with_ram_signals(&self, signals: Signals) -> Result<Signals> {
        let policy = self.live_ram_policy()?;
        let is_wanted = |input| {
            let is_at_hand = self.routing.as_ref().is_none_or(|trace| trace.provides(input));
            policy.kind().needs(input) && (is_at_hand || !policy.kind().can_do_without(input))
        };
        Ok(Signals {
            scores: signals.scores || is_wanted(Input::Scores),
            look_ahead: signals.look_ahead || is_wanted(Input::LookAhead),
        })
    }

    /// The decoded tokens of one step that the signals' buffers need rows for.
    pub(crate) fn most_tokens_with_signals(&self) -> usize {
        let longest_draft = self.drafts.longest.unwrap_or(self.drafts.usual_longest(false));
        self.sequences.max(self.parallel).saturating_mul(longest_draft.saturating_add(1)).max(LEAST_TOKENS)
    }
}

impl Plan {
    /// The signals that each decode step computes.
    pub fn signals(&self) -> Signals {
        self.buffers.signals.as_ref().map_or_else(Signals::default, |layout| layout.computed)
    }
}

/// What a device holds of the signals, and how the host is to read that.
#[derive(Clone, Debug)]
pub(crate) struct SignalLayout {
    pub(crate) computed: Signals,
    /// The most decoded tokens in a step.
    pub(crate) tokens: usize,
    pub(crate) experts: usize,
    /// For each layer, whether its router scores by sigmoid and not by softmax.
    pub(crate) is_by_sigmoid: Vec<bool>,
}

impl SignalLayout {
    /// The floats of a token's logits. A router's product may have one more column, for a shared expert's gate.
    pub(crate) fn logits_width(&self) -> usize {
        (self.experts + 1).next_multiple_of(4)
    }
}

/// The signals of one step's decoded tokens, on the host.
pub(crate) struct StepSignals {
    layout: SignalLayout,
    /// The step's decoded rows.
    rows: Range<usize>,
    /// Whether they come from a forced routing, so that what the devices compute is dropped.
    are_forced: bool,
    /// By token and then by layer. One that has not been read is empty.
    layers: Vec<LayerSignals>,
}

#[derive(Clone, Default)]
struct LayerSignals {
    scores: Vec<f32>,
    look_ahead: Vec<u16>,
}

impl StepSignals {
    pub(crate) fn new(layout: SignalLayout) -> Self {
        Self { layout, rows: 0..0, are_forced: false, layers: Vec::new() }
    }

    /// Forgets the step before, and refuses one that decodes more tokens than the devices have room for.
    pub(crate) fn begin_step(&mut self, decoded: &Range<usize>) -> Result<()> {
        if decoded.len() > self.layout.tokens {
            return Err(Error::Options(format!(
                "a step decodes {} tokens, and there is room for the signals of {}; take fewer, or raise `Options::sequences`",
                decoded.len(),
                self.layout.tokens
            )));
        }
        self.rows = decoded.clone();
        self.are_forced = false;
        self.layers.resize_with(decoded.len() * self.layout.is_by_sigmoid.len(), LayerSignals::default);
        for layer in &mut self.layers {
            layer.scores.clear();
            layer.look_ahead.clear();
        }
        Ok(())
    }

    /// The number of decoded tokens.
    pub(crate) fn tokens(&self) -> usize {
        self.rows.len()
    }

    /// A prompt's row has none.
    fn index(&self, row: usize, layer: usize) -> Option<usize> {
        self.rows.contains(&row).then(|| (row - self.rows.start) * self.layout.is_by_sigmoid.len() + layer)
    }

    pub(crate) fn scores(&self, row: usize, layer: usize) -> &[f32] {
        self.index(row, layer).map_or(&[], |index| &self.layers[index].scores)
    }

    pub(crate) fn look_ahead(&self, row: usize, layer: usize) -> &[u16] {
        self.index(row, layer).map_or(&[], |index| &self.layers[index].look_ahead)
    }

    /// Takes what the views of `Device::signals` held: every token's logits, and then every token's look-ahead as a
    /// `Route` operation writes it.
    pub(crate) fn set_from_device(&mut self, shape: &ModelShape, layer: usize, floats: &[f32]) -> Result<()> {
        if self.are_forced || self.rows.is_empty() {
            return Ok(());
        }
        let Signals { scores, look_ahead } = self.layout.computed;
        let (all_logits, routings) = floats.split_at(if scores { self.tokens() * shape.experts } else { 0 });

        for (token, logits) in all_logits.chunks_exact(shape.experts).enumerate() {
            let scores = &mut self.layers[token * shape.layers() + layer].scores;
            scores.clear();
            scores.extend_from_slice(logits);
            if self.layout.is_by_sigmoid[layer] {
                sigmoid(scores)
            } else {
                softmax(scores)
            }
            if !scores.iter().all(|score| score.is_finite()) {
                return Err(Error::NotFinite);
            }
        }

        if look_ahead && shape.next_layer_with_experts(layer).is_some() {
            let valid_experts = 0.0..shape.experts as f32;
            for (token, routing) in routings.chunks_exact(2 * shape.top_k).enumerate() {
                let (experts, weights) = routing.split_at(shape.top_k);
                let is_sound = experts.iter().all(|expert| valid_experts.contains(expert))
                    && weights.iter().all(|weight| weight.is_finite());
                if !is_sound {
                    return Err(Error::NotFinite);
                }
                let foretold = &mut self.layers[token * shape.layers() + layer].look_ahead;
                foretold.clear();
                foretold.extend(experts.iter().map(|&expert| expert as u16));
            }
        }
        Ok(())
    }

    /// Takes a row's signals from a forced routing, whose model may have more layers and fewer experts than this one.
    pub(crate) fn set_from_trace(
        &mut self,
        shape: &ModelShape,
        row: usize,
        recorded: Row,
        recorded_shape: &ModelShape,
    ) {
        let Some(first) = self.index(row, 0) else { return };
        self.are_forced = true;
        let computed = self.layout.computed;
        let layers = recorded.scores().zip(recorded.look_ahead()).take(shape.layers());
        for (layer, (scores, look_ahead)) in layers.enumerate().filter(|&(layer, _)| shape.expert_bytes[layer] > 0) {
            let own = &mut self.layers[first + layer];
            if computed.scores && scores.len() > 0 {
                own.scores.extend(scores);
                own.scores.resize(shape.experts, 0.0);
            }
            let next_layer = shape.next_layer_with_experts(layer);
            if computed.look_ahead && next_layer == recorded_shape.next_layer_with_experts(layer) {
                own.look_ahead.extend_from_slice(look_ahead);
            }
        }
    }
}

fn sigmoid(logits: &mut [f32]) {
    for logit in logits {
        *logit = (1.0 + (-*logit).exp()).recip();
    }
}

fn softmax(logits: &mut [f32]) {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut sum = 0.0;
    for logit in logits.iter_mut() {
        *logit = (*logit - largest).exp();
        sum += *logit;
    }
    for logit in logits {
        *logit /= sum;
    }
}
