//! What drafts are predicted to cost under a layout. A run starts from these figures, and corrects them by its clock.

use super::cost::Cost;
use super::layout::Layout;
use super::outline::Part;
use super::{HOST, Planner};

/// The uncached experts that a draft's token adds to its step, as a share of those of a token on its own. Four tokens
/// have 2.1 to 2.75 tokens' worth of experts, and those that they share are the likeliest to be cached.
pub(crate) const NEW_EXPERT_SHARE: f64 = 0.6;
/// The share of a prediction head's guesses that is taken to hold.
const ASSUMED_ACCEPTANCE: f64 = 0.75;

/// Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Prices {
    /// A step of one token, without its uncached experts.
    pub(crate) step: f64,
    /// Each further token in the step, likewise.
    pub(crate) token: f64,
    /// Each further [group](crate::groups) of them.
    pub(crate) further_group: f64,
    /// One expert that no GPU has, with the chance that it has to come from disk.
    pub(crate) expert: f64,
    /// How many of those a step of one token has.
    pub(crate) uncached: f64,
    pub(crate) head_guess: f64,
    pub(crate) model_guess: f64,
}

impl Prices {
    pub(crate) fn plain_step(&self) -> f64 {
        self.step + self.uncached * self.expert
    }

    /// How many times as fast the head makes decoding, at its best length. It is never below 1, since no draft is a length.
    pub(super) fn gain_of_head(&self, longest: usize) -> f64 {
        let per_draft = self.head_guess + self.token + NEW_EXPERT_SHARE * self.uncached * self.expert;
        let gain = |length: usize| {
            let tokens: f64 = (0..=length).map(|drafts| ASSUMED_ACCEPTANCE.powi(drafts as i32)).sum();
            tokens * self.plain_step() / (self.plain_step() + length as f64 * per_draft)
        };
        (1..=longest).map(gain).fold(1.0, f64::max)
    }
}

impl Planner<'_> {
    pub(super) fn prices(&self, layout: &Layout) -> Prices {
        let placement = &layout.placement;
        let top_k = self.outline.top_k as f64;
        let output = self.cost(layout, Part::Output, placement.output);
        let mut prices = Prices { token: output.per_token, ..Prices::default() };
        if placement.output != HOST {
            prices.further_group = output.decode;
        }
        let mut uncached_seconds = 0.0;
        for (index, place) in placement.layers.iter().enumerate() {
            let mut expert = self.cost(layout, Part::Experts(index), place.experts);
            // An expert that a draft adds may have to be read first, and the CPU works meanwhile.
            expert.decode = expert.decode.max(self.disk_seconds_per_expert(layout, index));
            let dense = self.cost(layout, Part::Dense(index), place.device);
            prices.token += dense.per_token;
            if place.device != HOST {
                prices.further_group += dense.decode;
            }
            if layout.geometry.shape().pools[index].is_none() {
                // Nothing counts this layer's experts, so they are part of a token's price.
                prices.token += NEW_EXPERT_SHARE * top_k * expert.decode;
                continue;
            }
            let uncached = if place.device == HOST { top_k } else { top_k * (1.0 - layout.hit_rate()) };
            prices.uncached += uncached;
            uncached_seconds += uncached * expert.decode;
            prices.token += (1.0 - NEW_EXPERT_SHARE) * uncached * expert.per_token;
            // A cached expert spares the CPU, but the GPU must read it.
            let cached_expert = self.cost(layout, Part::Experts(index), place.device);
            prices.token += NEW_EXPERT_SHARE * (top_k - uncached) * cached_expert.decode;
        }
        // Misses that are uploaded take the CPU no time, so its figure can exceed the whole step's.
        let plain_step = self.decode_speed(layout).recip();
        uncached_seconds = uncached_seconds.min(0.9 * plain_step);
        prices.step = plain_step - uncached_seconds;
        prices.expert = uncached_seconds / prices.uncached.max(1.0);

        if let Some(head) = &self.outline.drafts.head {
            let speeds = &self.speeds[placement.head.device];
            let dense = self.cost(layout, Part::Head, placement.head.device).decode;
            let experts = top_k * self.cost(layout, Part::HeadExperts, placement.head.experts).decode;
            let overhead = head.block.operations as f64 * speeds.operation + 2.0 * speeds.round_trip;
            prices.head_guess = dense + experts + output.decode + overhead;
        }
        if let Some(model) = &self.outline.drafts.model {
            let speeds = &self.speeds[self.outline.drafts.model_device(placement)];
            let reading = |part| model.uses(part) as f64 * Cost::on_gpu(model.load(part), speeds).decode;
            let operations: usize = model.layers.iter().map(|layer| layer.operations).sum();
            let overhead = operations as f64 * speeds.operation + speeds.round_trip;
            prices.model_guess = model.parts().map(reading).sum::<f64>() + overhead;
        }
        prices
    }
}
