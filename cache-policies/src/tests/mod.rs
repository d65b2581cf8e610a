mod arrays;
mod baselines;
mod foresight;
mod joint_steps;
mod joint_traces;
mod pacing;
mod ram;
mod reads;
mod replays;
mod signals;
mod tables;
mod timings;
mod traces;
mod two_tiers;
mod verifying_steps;
mod verifying_traces;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::*;

fn cache(policy: &str, slots: usize, top_k: usize) -> Cache {
    let geometry = Geometry::new(&ModelShape::new(16, top_k, vec![100]), CacheSize::Slots(slots));
    Cache::new(geometry, &Registry::builtin().resolve(policy).unwrap()).unwrap()
}

/// Plays one event a token on a one-layer model, and returns who is resident afterwards.
fn play(cache: &mut Cache, events: &[&[u16]]) -> Vec<usize> {
    for experts in events {
        cache.begin_token(None);
        cache.access(&Access::new(0, experts));
    }
    cache.slots().resident().map(Key::index).collect()
}

#[test]
fn every_policy_keeps_the_invariants() {
    let registry = Registry::builtin();
    for kind in registry.kinds() {
        testing::check_policy(&registry.resolve(kind.name()).unwrap());
        testing::check_policy(&registry.resolve(&format!("{}:per-layer", kind.name())).unwrap());
    }
}

#[test]
fn a_policy_that_asks_for_nonsense_cannot_break_the_cache() {
    struct Chaos(ChaCha8Rng);
    impl Policy for Chaos {
        fn decode(&mut self, _: &Event, slots: &mut Slots) {
            let beyond = slots.geometry().keys() as u32 + 3;
            for _ in 0..6 {
                let victim = self.0.random_bool(0.7).then(|| Key(self.0.random_range(0..beyond)));
                let _ = slots.admit(Key(self.0.random_range(0..beyond)), victim);
            }
        }
        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let mut registry = Registry::builtin();
    registry.register(PolicyKind::new("chaos", "", |_| Chaos(ChaCha8Rng::seed_from_u64(1))));
    testing::check_policy(&registry.resolve("chaos").unwrap());
    testing::check_joint_steps(&registry.resolve("chaos").unwrap());
}

#[test]
fn lru_looks_a_whole_event_up_before_evicting() {
    // Taken one expert at a time, 3 would evict 0 just before its use.
    let mut cache = cache("lru", 3, 2);
    assert_eq!(play(&mut cache, &[&[1, 0], &[2, 1], &[3, 0]]), [0, 2, 3]);
    assert_eq!((cache.counts().hits, cache.counts().misses), (2, 4));
}

#[test]
fn slru_protects_a_reused_expert_from_a_scan() {
    let events: &[&[u16]] = &[&[0], &[0], &[1], &[2], &[3], &[4], &[5]];
    assert_eq!(play(&mut cache("slru", 4, 1), events), [0, 3, 4, 5]);
    assert_eq!(play(&mut cache("lru", 4, 1), events), [2, 3, 4, 5]);
}

#[test]
fn pinned_counts_then_never_changes() {
    let mut cache = cache("pinned:warmup=5", 2, 1);
    assert_eq!(play(&mut cache, &[&[7], &[3], &[7], &[9], &[9]]), [0; 0]);
    assert_eq!(play(&mut cache, &[&[1], &[1], &[1], &[7]]), [7, 9]);
    assert_eq!((cache.counts().hits, cache.counts().uploads), (1, 2));
}

#[test]
fn a_swap_keeps_the_contents() {
    let mut cache = cache("lru", 3, 1);
    play(&mut cache, &[&[4], &[5], &[6]]);
    cache.set_policy(&Registry::builtin().resolve("slru").unwrap()).unwrap();
    assert_eq!(play(&mut cache, &[&[4], &[7]]), [4, 6, 7]);
    assert_eq!(cache.counts().hits, 1);
}

#[test]
fn the_allowance_carries_over_up_to_four_tokens_or_one_expert() {
    // 10 bytes a token buy a 100-byte expert on the tenth token; a refusal evicts nothing.
    let mut slow = cache("lru", 1, 1);
    slow.set_allowance(Allowance::BytesPerToken(10));
    assert_eq!(play(&mut slow, &[&[1u16][..]; 9]), [0; 0]);
    assert_eq!(play(&mut slow, &[&[1], &[2]]), [1]);

    // Twenty idle tokens at 50 bytes save 200 bytes, not 1,000.
    let mut idle = cache("lru", 8, 4);
    idle.set_allowance(Allowance::BytesPerToken(50));
    (0..20).for_each(|_| idle.begin_token(None));
    assert_eq!(play(&mut idle, &[&[3, 2, 1, 0]]), [0, 1]);
}

#[test]
fn a_miss_that_the_token_waits_for_is_not_rationed() {
    let mut cache = cache("lru", 4, 2);
    cache.set_allowance(Allowance::BytesPerToken(0));
    cache.set_on_miss(OnMiss::Upload);
    assert_eq!(play(&mut cache, &[&[1, 2]]), [1, 2]);
    cache.set_on_miss(OnMiss::Split(0.5));
    assert_eq!(play(&mut cache, &[&[9, 8]]), [1, 2, 8]);
}

#[test]
fn each_policy_keeps_what_its_rule_says() {
    let singly =
        |policy, slots, experts: &[u16]| play(&mut cache(policy, slots, 1), &experts.chunks(1).collect::<Vec<_>>());
    assert_eq!(singly("fifo", 3, &[0, 1, 2, 0, 3]), [1, 2, 3]);
    // The hand clears 0's mark and takes 1, then goes on to 2 and 3 before it comes back to 0.
    assert_eq!(singly("sieve", 3, &[0, 1, 2, 0, 3, 4, 5]), [0, 4, 5]);
    // 0's three uses keep it through the scan, until 3 has four.
    assert_eq!(singly("lfu", 2, &[0, 0, 0, 1, 2, 1, 3, 3, 3, 3, 1]), [1, 3]);
    // 0 earns the main queue with two hits; 1 is evicted, and returns there as a ghost.
    assert_eq!(singly("s3-fifo:small=0.34", 3, &[0, 0, 0, 1, 2, 3, 1, 4, 5, 6]), [0, 1, 6]);
    // 1's ghost raises the recent list's target to 1, so the next victim is the frequent 0.
    assert_eq!(singly("arc", 2, &[0, 0, 1, 2, 1]), [1, 2]);
    // At 4's miss, 0 is 4 old in class 2, and 3 is 2 old in class 0.
    assert_eq!(singly("class-lru", 3, &[0, 0, 0, 0, 0, 2, 3, 2, 4]), [0, 2, 4]);
    // Three uses are 1.5 times two, and four are twice.
    assert_eq!(singly("decayed:half-life=1e9:margin=1.6", 1, &[0, 0, 1, 1, 1]), [0]);
    assert_eq!(singly("decayed:half-life=1e9:margin=1.6", 1, &[0, 0, 1, 1, 1, 1]), [1]);
    assert_eq!(singly("decayed:half-life=0.5", 1, &[0, 0, 1]), [1]);
}

#[test]
fn router_score_prefers_weight_to_frequency() {
    let mut cache = cache("router-score", 2, 2);
    for (experts, weights) in [([0, 1], [0.9, 0.1]), ([0, 1], [0.9, 0.1]), ([2, 1], [0.9, 0.1])] {
        cache.begin_token(None);
        cache.access(&Access::new(0, &experts).weighted(&weights));
    }
    assert_eq!(play(&mut cache, &[]), [0, 2]);
}

#[test]
fn a_prefetch_is_useful_or_wasted() {
    let profile = [0, 5, 5, 0].repeat(4).into();
    let geometry = Geometry::new(&ModelShape::new(16, 1, vec![100]), CacheSize::Slots(2));
    let mut cache =
        Cache::new(geometry, &Registry::builtin().resolve("pinned").unwrap().with_profile(profile)).unwrap();
    assert_eq!(play(&mut cache, &[&[9], &[2], &[2]]), [1, 2]);
    cache.set_policy(&Registry::builtin().resolve("lru").unwrap()).unwrap();
    play(&mut cache, &[&[7], &[8]]);
    let counts = cache.counts();
    assert_eq!((counts.uploads, counts.prefetches, counts.useful_prefetches, counts.wasted_prefetches), (4, 2, 1, 1));
}
