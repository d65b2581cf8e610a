//! Value each expert by the uses that [`forecast`] expects of it: at its layer's next event, and in `horizon` tokens
//! after that. At an event, first learn from it. Then offer the misses, the most valuable first, the slot of the least
//! valuable resident: each must beat it by a margin. Then prefetch the absent experts of the layer `lead` ahead, the
//! likeliest first, while their chance is high enough. An expert of this event may be a victim.
//!
//! Uploads are paid from a purse that each event adds to: `uploads` for each expert that it missed or had prefetched,
//! and never more than its share of the allowance. The emptier the purse, the higher the margin and the chance needed.
//!
//! In a joint step an expert's chance is that of being used by any of the tokens, and the purse's size and its share of
//! the allowance are those of all the tokens together. Drafts are among the tokens, so their ids drive prefetches too.

mod forecast;
mod history;
mod residents;

use forecast::{Forecast, When};
use residents::{DISCOUNT, Offer, Residents, cheapest_of};

use crate::trace::Verdict;
use crate::{Event, Key, ModelShape, Policy, PolicyKind, PrefillToken, Slots};

/// The purse holds this many times top-k uploads for each token of the step.
const PURSE_SIZE: f32 = 4.0;
/// With a full purse and with an empty one: the uses by which a miss must beat its victim.
const MARGINS: [f32; 2] = [0.0, 1.5];
/// Likewise, the chance that a prefetch needs.
const CHANCES: [f32; 2] = [0.6, 1.0];

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("precedent", "Keep and prefetch what earlier occurrences of the token went on to use.", |setup| {
        let shape = setup.geometry.shape();
        Precedent {
            forecast: Forecast::new(setup.geometry, setup.parameter("precedents") as usize),
            residents: Residents::new(setup.geometry),
            lead: setup.parameter("lead") as usize,
            horizon: setup.parameter("horizon") as f32,
            income: setup.parameter("uploads") as f32,
            expert_bytes_per_token: shape.token_bytes() as f32 / shape.top_k as f32,
            purse: 0.0,
            full_purse: 0.0,
            step: None,
            chances: vec![0.0; shape.experts],
            candidates: Vec::new(),
        }
    })
    .whole_parameter("lead", 3, 0..=4096, "layers ahead to prefetch for; 0 for no prefetching")
    .parameter("uploads", 0.45, 0.0..=10.0, "the most uploads for each expert that had to be fetched or computed")
    .parameter("horizon", 3.0, 0.0..=1e4, "tokens after the next use that a value looks ahead")
    .whole_parameter("precedents", 16, 0..=56, "earlier tokens that vote")
}

struct Precedent {
    forecast: Forecast,
    residents: Residents,
    lead: usize,
    horizon: f32,
    income: f32,
    /// What one upload at every event of a token would come to.
    expert_bytes_per_token: f32,
    purse: f32,
    /// The most that the purse holds in the current step.
    full_purse: f32,
    step: Option<u64>,
    chances: Vec<f32>,
    /// The best last.
    candidates: Vec<Offer>,
}

impl Precedent {
    fn begin_step(&mut self, event: &Event, shape: &ModelShape) {
        self.step = Some(event.step);
        self.full_purse = PURSE_SIZE * (shape.top_k * event.tokens().len()) as f32;
        let any_token_is_known = self.forecast.begin_step(event);
        if any_token_is_known {
            for layer in event.layer + 1..shape.layers() {
                self.revalue(layer, When::ThisStep);
            }
        }
    }

    fn revalue(&mut self, layer: usize, when: When) {
        self.residents.revalue(layer, |values| self.forecast.expected_uses(layer, when, self.horizon, values));
    }

    fn price(&self, [full, empty]: [f32; 2]) -> f32 {
        if self.purse < 1.0 { f32::INFINITY } else { empty + (full - empty) * self.purse / self.full_purse }
    }

    /// A free slot costs nothing from the purse, and nor does a miss that is uploaded in any case.
    fn upload(&mut self, key: Key, victim: Option<Offer>, slots: &mut Slots) -> bool {
        let admitted = slots.admit_over(key, || victim.map(|(_, victim)| victim));
        if let Ok(Some(victim)) = admitted {
            self.residents.remove(victim);
            self.purse -= f32::from(!slots.is_awaited(key));
        }
        admitted.is_ok()
    }

    fn admit_misses(&mut self, event: &Event, slots: &mut Slots) {
        self.candidates
            .splice(.., event.misses.iter().map(|&miss| (self.residents.value(miss) * (1.0 - DISCOUNT), miss)));
        self.candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut cheapest = self.residents.cheapest_settled(event.pool, event);
        while let Some((value, miss)) = self.candidates.pop() {
            let margin = if slots.is_awaited(miss) { 0.0 } else { self.price(MARGINS) };
            if self.upload(miss, cheapest.filter(|&(least, _)| value > least + margin), slots) {
                self.residents.settle(miss);
                cheapest = self.residents.cheapest_settled(event.pool, event);
            }
        }
    }

    /// At most `most`, since what the link cannot carry before that layer's turn is wasted.
    fn prefetch(&mut self, layer: usize, most: usize, event: &Event, slots: &mut Slots) {
        let Some(pool) = slots.geometry().pool_of_layer(layer) else { return };
        self.revalue(layer, When::ThisStep);
        self.forecast.expected_uses(layer, When::ThisStep, 0.0, &mut self.chances);
        let (needed, offers) =
            (self.price(CHANCES), self.chances.iter().copied().zip(slots.geometry().layer_keys(layer)));
        self.candidates.clear();
        self.candidates.extend(offers.filter(|&(chance, key)| chance > needed && !slots.contains(key)));
        self.candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        for _ in 0..most {
            let Some((_, key)) = self.candidates.pop().filter(|&(chance, _)| chance > self.price(CHANCES)) else {
                break;
            };
            let victims = [self.residents.cheapest_spent(pool, event), self.residents.cheapest_settled(pool, event)];
            if self.upload(key, cheapest_of(victims.into_iter().flatten()), slots) {
                self.residents.stage(key, pool, event.step);
            }
        }
    }
}

impl Policy for Precedent {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        if self.step != Some(event.step) {
            self.begin_step(event, slots.geometry().shape());
        }
        self.forecast.learn(event);
        let absent = event.misses.len() + self.residents.arrive(event);
        self.revalue(event.layer, When::NextStep);

        // The uploads at each event that the step's allowance comes to.
        let allowed_uploads = match slots.allowance().bytes_per_token() {
            Some(bytes) => event.tokens().len() as f32 * bytes as f32 / self.expert_bytes_per_token,
            None => f32::MAX,
        };
        self.purse = (self.purse + allowed_uploads.min(self.income * absent as f32)).min(self.full_purse);
        self.admit_misses(event, slots);
        if self.lead > 0 {
            self.prefetch(
                event.layer + self.lead,
                (2.0 * allowed_uploads).ceil().min(self.full_purse) as usize,
                event,
                slots,
            );
        }
    }

    fn adopt(&mut self, key: Key, _pool: usize) {
        self.residents.settle(key);
    }

    fn prefill(&mut self, token: &PrefillToken) {
        self.forecast.learn_prompt(token.token, token.keys);
    }

    fn end_verifying_step(&mut self, verdicts: &[Verdict]) {
        self.forecast.learn_verdicts(verdicts);
    }
}
