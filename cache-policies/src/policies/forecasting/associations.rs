//! What one expert's use says about another's, learnt as the tokens pass.
//!
//! A *cue* is an expert that a recent event chose. Each cue has a row of weights for the layer that is forecast, one for
//! each of its experts, and the rows of an event's cues are added to the forecast's log-odds. When the outcome is known,
//! each of those rows moves along the error. That is logistic regression by stochastic gradient descent.
//!
//! Between two events the experts' own bytes drive the table out of the processor's caches, so its cost is the lines of
//! memory that it touches. That is why the weights are 16-bit, and rows are whole lines.

use crate::{Geometry, Key};

/// An event gives at most this many cues. Its heaviest experts say the most, and each cue costs a row of memory traffic.
const CUES_PER_EVENT: usize = 4;
/// A table that would be larger shares each row among several cues.
const MOST_BYTES: usize = 12 << 20;
/// A row's first correction is this many times the rate larger than a late one.
const EAGERNESS: f32 = 9.0;
/// The experts in a [`Line`].
const LINE: usize = 32;
/// The log-odds of one unit of a weight, which therefore lies between −16 and 16.
const WEIGHT_UNIT: f32 = 1.0 / 2048.0;

/// The cues of one event.
#[derive(Clone, Copy, Default)]
pub(in crate::policies) struct Cues {
    experts: [u16; CUES_PER_EVENT],
    /// How much each of them counts.
    strengths: [f32; CUES_PER_EVENT],
    count: usize,
}

impl Cues {
    /// `keys` are one layer's, by descending weight.
    pub(in crate::policies) fn new(keys: &[Key], geometry: &Geometry) -> Self {
        let mut cues = Self { count: keys.len().min(CUES_PER_EVENT), ..Self::default() };
        for rank in 0..cues.count {
            cues.experts[rank] = geometry.expert(keys[rank]) as u16;
            cues.strengths[rank] = strength(rank, keys.len());
        }
        cues
    }

    /// Each cue's expert and strength.
    fn each(&self) -> impl Iterator<Item = (u16, f32)> {
        self.experts.into_iter().zip(self.strengths).take(self.count)
    }
}

/// How much the expert of some rank among `chosen` counts: 1.5 for the first, down to 0.5 for the last. Ranks stand in
/// for the router's weights, which many traces lack.
pub(in crate::policies) fn strength(rank: usize, chosen: usize) -> f32 {
    if chosen <= 1 { 1.0 } else { 1.5 - rank as f32 / (chosen - 1) as f32 }
}

/// Fixed-point numbers for as many experts as fill one of the processor's cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Line([i16; LINE]);

// These stay out of line, since the compiler vectorises them only while it knows that the two lines are apart.
impl Line {
    /// Adds `weights` times a factor, in units four times theirs.
    #[inline(never)]
    fn add_product(&mut self, weights: &Self, factor: i16) {
        for (sum, &weight) in self.0.iter_mut().zip(&weights.0) {
            *sum = sum.saturating_add(quarter_product(weight, factor));
        }
    }

    /// Adds `errors` times `step`, all of them factors, to weights.
    #[inline(never)]
    fn move_along(&mut self, errors: &Self, step: i16) {
        for (weight, &error) in self.0.iter_mut().zip(&errors.0) {
            // The product comes in half units of weight, which lets it be rounded.
            *weight = weight.saturating_add((quarter_product(error, step) + 1) >> 1);
        }
    }
}

pub(in crate::policies) struct Associations {
    experts: usize,
    lines_per_row: usize,
    rows_per_layer: usize,
    /// By layer, row and expert, in units of [`WEIGHT_UNIT`].
    weights: Vec<Line>,
    /// How often each row has been corrected.
    corrections: Vec<u16>,
    /// The least share of an error by which a row moves.
    rate: f32,
    /// Memory for a row of sums, or of errors.
    scratch: Vec<Line>,
}

impl Associations {
    /// A table for forecasts from the cues of so many `events`. The same expert has another row in each of them.
    pub(in crate::policies) fn new(geometry: &Geometry, events: usize, rate: f32) -> Self {
        let shape = geometry.shape();
        let lines_per_row = shape.experts.div_ceil(LINE);
        let affordable_rows = MOST_BYTES / size_of::<Line>() / (shape.layers() * lines_per_row).max(1);
        let rows_per_layer = (events * shape.experts).min(affordable_rows).max(1);
        let rows = rows_per_layer * shape.layers();
        Self {
            experts: shape.experts,
            lines_per_row,
            rows_per_layer,
            weights: vec![Line::default(); rows * lines_per_row],
            corrections: vec![0; rows],
            rate,
            scratch: vec![Line::default(); lines_per_row],
        }
    }

    /// Reads a little of each line that some cues will need, so that all of them are waited for at once.
    #[inline]
    pub(in crate::policies) fn touch(&self, layer: usize, events: &[Cues]) {
        let mut bits = 0;
        for (nth, cues) in events.iter().enumerate() {
            for &cue in &cues.experts {
                let row = self.row(layer, nth, cue);
                bits |= self.corrections[row] as i16;
                for line in &self.weights[row * self.lines_per_row..][..self.lines_per_row] {
                    bits |= line.0[0];
                }
            }
        }
        std::hint::black_box(bits);
    }

    /// Adds what the cues of some events say to the log-odds of a layer's experts.
    pub(in crate::policies) fn add_to(&mut self, log_odds: &mut [f32], layer: usize, events: &[Cues]) {
        self.scratch.fill(Line::default());
        for (nth, cues) in events.iter().enumerate() {
            for (cue, strength) in cues.each() {
                let row = self.row(layer, nth, cue);
                let strength = to_factor(strength);
                for (sums, weights) in self.scratch.iter_mut().zip(&self.weights[row * self.lines_per_row..]) {
                    sums.add_product(weights, strength);
                }
            }
        }
        for (log_odds, sums) in log_odds.chunks_mut(LINE).zip(&self.scratch) {
            for (log_odds, &sum) in log_odds.iter_mut().zip(&sums.0) {
                *log_odds += 4.0 * WEIGHT_UNIT * f32::from(sum);
            }
        }
    }

    /// Learns from the `errors`, outcome less forecast, of a forecast that was made from the same cues.
    pub(in crate::policies) fn correct(&mut self, errors: &[f32], layer: usize, events: &[Cues]) {
        for (fixed, errors) in self.scratch.iter_mut().zip(errors.chunks(LINE)) {
            for (fixed, &error) in fixed.0.iter_mut().zip(errors) {
                *fixed = to_factor(error);
            }
        }
        for (nth, cues) in events.iter().enumerate() {
            // The fewer the cues, the more of the error each has to explain.
            let rate = self.rate * CUES_PER_EVENT as f32 / cues.count.max(1) as f32;
            for (cue, strength) in cues.each() {
                let row = self.row(layer, nth, cue);
                self.corrections[row] = self.corrections[row].saturating_add(1);
                // A new row learns fast, and an old one still follows a change of subject.
                let step = to_factor(strength * rate * (1.0 + EAGERNESS / f32::from(self.corrections[row]).sqrt()));
                for (weights, errors) in self.weights[row * self.lines_per_row..].iter_mut().zip(&self.scratch) {
                    weights.move_along(errors, step);
                }
            }
        }
    }

    /// The row for a layer's forecast that belongs to an expert of the `nth` event.
    #[inline]
    fn row(&self, layer: usize, nth: usize, expert: u16) -> usize {
        let cue = nth * self.experts + usize::from(expert);
        let row = if cue < self.rows_per_layer { cue } else { cue % self.rows_per_layer };
        layer * self.rows_per_layer + row
    }
}

/// A *factor* is a number between −2 and 2, in units of 2⁻¹⁴.
#[inline]
fn to_factor(number: f32) -> i16 {
    // Floats of this size are 2⁻¹⁴ apart, so the sum has the factor in its low bits. A cast would not be vectorised.
    const SHIFT: f32 = 768.0;
    (number + SHIFT).to_bits() as i16
}

/// A quarter of a number times a factor, in the number's own units. It is one SIMD instruction.
#[inline]
fn quarter_product(number: i16, factor: i16) -> i16 {
    ((i32::from(number) * i32::from(factor)) >> 16) as i16
}

/// An S-shaped curve from log-odds to a chance. Unlike the logistic function it needs only operations that every
/// machine rounds alike, so a trace replays to the same counts everywhere.
#[inline]
pub(in crate::policies) fn chance(log_odds: f32) -> f32 {
    0.5 + 0.5 * log_odds / (4.0 + log_odds * log_odds).sqrt()
}
