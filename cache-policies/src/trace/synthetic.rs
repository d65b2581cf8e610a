//! Seeded routing with a real model's skew and reuse, for timing a model whose weights are random.
//!
//! Each of a token's experts repeats one that a recent token used in that layer, or is drawn by popularity. The
//! constants are fitted to the LRU and Belady miss curves of Qwen3-30B-A3B; docs/policies.md has the comparison.

use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Builder, Header, Phase, Trace, encode_weight};
use crate::{Error, ModelShape};

/// The most popular expert is drawn e⁹ times as often as the least.
const SKEW: f64 = 9.0;
/// The chance of a repeat.
const REPEAT: f64 = 0.4;
/// The chance, at each token looked back to, of looking one further.
const LOOK_FURTHER: f64 = 0.55;

impl Trace {
    /// `steps` decode steps of one request, without token ids.
    pub fn synthetic(layers: usize, experts: usize, top_k: usize, steps: usize, seed: u64) -> Result<Self, Error> {
        let mut builder = Builder::new(Header::new("synthetic", ModelShape::new(experts, top_k, vec![1; layers])))
            .map_err(Error::Trace)?;
        builder.check_room(steps).map_err(Error::Trace)?;
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let popularity = WeightedIndex::new((0..experts).map(|rank| (-SKEW * rank as f64 / experts as f64).exp()));
        let popularity = popularity.map_err(|error| Error::Trace(error.to_string()))?;
        let ranked = |_| {
            let mut ids: Vec<u32> = (0..experts as u32).collect();
            ids.shuffle(&mut rng);
            ids
        };
        let rankings: Vec<Vec<u32>> = (0..layers).map(ranked).collect();
        let weights: Vec<u16> =
            (0..top_k).map(|nth| encode_weight((2 * (top_k - nth)) as f32 / (top_k * (top_k + 1)) as f32)).collect();
        let mut chosen = Vec::new();
        for step in 0..steps {
            builder.begin_row(0, Phase::Decode, None);
            for (layer, ranking) in rankings.iter().enumerate() {
                chosen.clear();
                while chosen.len() < top_k {
                    let back =
                        rng.random_bool(REPEAT).then(|| (1..).find(|_| !rng.random_bool(LOOK_FURTHER))).flatten();
                    let earlier =
                        back.and_then(|back| step.checked_sub(back)).map(|step| (step * layers + layer) * top_k);
                    let repeated = earlier.and_then(|first| builder.trace.experts[first..][..top_k].choose(&mut rng));
                    let expert = repeated.map_or_else(|| ranking[popularity.sample(&mut rng)], |&expert| expert.into());
                    if !chosen.contains(&expert) {
                        chosen.push(expert);
                    }
                }
                builder.push_layer(&chosen, &weights, false).map_err(Error::Trace)?;
            }
        }
        Ok(builder.trace)
    }
}
