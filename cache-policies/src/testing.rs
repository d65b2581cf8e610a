//! Seeded property tests that any policy should pass.

use std::collections::HashMap;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    Access, Admission, Allowance, Cache, CacheSize, Counts, Geometry, Key, ModelShape, PolicyChoice, Registry,
};

const CASES: u64 = 48;
const TOKENS: u64 = 200;

/// Runs a policy over random models, sizes, allowances and routing, swapping it in and out, and checks after every
/// event that the cache agrees with a model built from its admissions alone.
///
/// # Panics
/// If an invariant breaks, if two runs with one seed differ, or if the policy never gets a hit.
pub fn check_policy(policy: &PolicyChoice) {
    let mut hits = 0;
    for seed in 0..CASES {
        let counts = run_case(policy, seed);
        assert_eq!(counts, run_case(policy, seed), "{policy} is not deterministic (seed {seed})");
        hits += counts.hits;
    }
    assert!(hits > 0, "{policy} never hit");
}

fn run_case(policy: &PolicyChoice, seed: u64) -> Counts {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let (experts, top_k) = (rng.random_range(4..=24), rng.random_range(1..=4));
    let sizes = (0..rng.random_range(1..=6)).map(|_| [0, 100, 100, 160][rng.random_range(0..4)]).collect();
    let shape = ModelShape::new(experts, top_k, sizes);
    let geometry = Geometry::new(&shape, CacheSize::Bytes(rng.random_range(0..=shape.total_bytes())));
    let ration = rng.random_bool(0.5).then(|| rng.random_range(0..500));
    let other = Registry::builtin().resolve("lru").expect("lru is built in");
    let swaps = seed % 3 == 2;

    let mut cache = Cache::new(geometry.clone(), policy).expect("the policy builds");
    cache.set_allowance(ration.map_or(Allowance::Unlimited, Allowance::BytesPerToken));
    let mut model = SlotModel::default();
    let ids: Vec<u16> = (0..experts as u16).collect();
    for step in 0..TOKENS {
        if swaps && step % 50 == 25 {
            cache.set_policy(if step % 100 == 25 { &other } else { policy }).expect("the policy builds");
        }
        let token = Some(rng.random_range(0..12));
        let mut route = |layer: usize| -> Vec<u16> {
            let count = if shape.expert_bytes[layer] > 0 { top_k } else { 0 };
            let skewed = ids.choose_multiple_weighted(&mut rng, count, |&id| 1.0 / f64::from(id + 1));
            skewed.expect("the weights are positive").copied().collect()
        };
        if step % 40 == 0 {
            let prompt: Vec<_> = (0..shape.layers()).map(&mut route).collect();
            cache.prefill(token, prompt.iter().map(Vec::as_slice));
        }
        cache.begin_token(token);
        for layer in shape.cached_layers() {
            let chosen = route(layer);
            let weights: Vec<f32> = (1..=top_k).map(|rank| 0.5 / rank as f32).collect();
            let resident = chosen.iter().filter(|&&id| model.holds(geometry.key(layer, id.into()))).count();
            let before = cache.counts();
            let next_uses: Vec<u32> = chosen.iter().map(|&id| 1 + u32::from(id)).collect();
            cache.access(&Access { layer, experts: &chosen, weights: &weights, next_uses: &next_uses });
            for admission in cache.slots().admissions() {
                model.apply(admission, &geometry);
            }
            let after = cache.counts();
            assert_eq!(after.hits - before.hits, resident as u64, "{policy}, seed {seed}");
            assert_eq!(after.misses - before.misses, (top_k - resident) as u64, "{policy}, seed {seed}");
            model.assert_matches(&cache);
        }
        if let Some(bytes) = ration {
            assert!(cache.counts().upload_bytes <= bytes * (step + 1), "{policy} overspent (seed {seed})");
        }
    }
    cache.counts()
}

/// What a device would hold after carrying out every admission.
#[derive(Default)]
struct SlotModel(HashMap<(usize, usize), Key>);

impl SlotModel {
    fn holds(&self, key: Key) -> bool {
        self.0.values().any(|&held| held == key)
    }

    fn apply(&mut self, admission: &Admission, geometry: &Geometry) {
        assert_eq!(geometry.pool_of(admission.key), Some(admission.pool));
        assert!(admission.slot < geometry.pools()[admission.pool].slots);
        assert!(!self.holds(admission.key), "an expert was admitted twice");
        assert_eq!(self.0.insert((admission.pool, admission.slot), admission.key), admission.victim);
    }

    fn assert_matches(&self, cache: &Cache) {
        assert_eq!(cache.slots().resident().count(), self.0.len());
        for (&(_, slot), &key) in &self.0 {
            assert_eq!(cache.slots().slot(key), Some(slot));
        }
    }
}
