//! The RAM cache, alone and below a device cache.

use std::collections::BTreeSet;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::testing::{RandomChoices, random_verdicts};
use crate::trace::{Choices, Header, RamSetup, Trace, Writer};
use crate::*;

/// One token's experts, layer by layer.
struct Token<'a>(&'a [&'a [u16]]);

impl Choices for Token<'_> {
    fn experts(&self, _token: usize, layer: usize) -> &[u16] {
        self.0[layer]
    }

    fn weights(&self, _token: usize, _layer: usize) -> &[f32] {
        &[]
    }
}

fn policy(name: &str) -> PolicyChoice {
    Registry::builtin().resolve(name).unwrap()
}

fn slots(shape: &ModelShape, slots: usize) -> Geometry {
    Geometry::new(shape, CacheSize::Slots(slots))
}

/// Plays tokens of a one-layer model through both caches, and returns RAM's counts for each.
fn play(device: &mut Cache, ram: &mut RamCache, tokens: &[&[u16]]) -> Vec<RamCounts> {
    let play_one = |experts: &&[u16]| {
        device.begin_token(None);
        ram.cache_mut().begin_token(None);
        device.access_step(0, &Token(&[experts]));
        ram.access_step(0, &Token(&[experts]), Some(device))
    };
    tokens.iter().map(play_one).collect()
}

fn resident(cache: &Cache) -> Vec<usize> {
    cache.slots().resident().map(Key::index).collect()
}

#[test]
fn ram_forgets_what_the_device_holds() {
    let shape = ModelShape::new(8, 2, vec![100]);
    let mut device = Cache::new(slots(&shape, 2), &policy("lru")).unwrap();
    let mut ram = RamCache::new(slots(&shape, 3), &policy("lru")).unwrap();
    // The device keeps 0 throughout, so RAM is asked for 0 1, 2, 3, 1, nothing, and 2. Its third event evicts 0.
    let counts = play(&mut device, &mut ram, &[&[0, 1], &[0, 2], &[0, 3], &[0, 1], &[0, 1], &[0, 2]]);
    let hits_and_reads: Vec<_> = counts.iter().map(|counts| (counts.hits, counts.disk_reads)).collect();
    assert_eq!(hits_and_reads, [(0, 2), (0, 1), (0, 1), (1, 0), (0, 0), (1, 0)]);
    assert_eq!(resident(ram.cache()), [1, 2, 3]);
}

#[test]
fn a_device_prefetch_is_a_read_unless_ram_holds_the_expert() {
    let shape = ModelShape::new(8, 1, vec![100]);
    let pins_4_and_5 = policy("pinned:warmup=2");
    let mut device = Cache::new(slots(&shape, 2), &pins_4_and_5).unwrap();
    let mut ram = RamCache::new(slots(&shape, 2), &policy("lru")).unwrap();
    // The third token misses 6, for which RAM evicts 4, and the device then prefetches 4 and 5.
    let counts = play(&mut device, &mut ram, &[&[4], &[5], &[6]]);
    assert_eq!((counts[2].misses, counts[2].passed_through), (1, 1));
    assert_eq!((counts[2].disk_reads, counts[2].disk_bytes), (2, 200));
    assert_eq!(resident(ram.cache()), [5, 6]);
}

#[test]
fn without_slots_every_use_is_a_read() {
    let shape = ModelShape::new(8, 2, vec![100]);
    let mut device = Cache::new(slots(&shape, 0), &policy("lru")).unwrap();
    let mut ram = RamCache::new(slots(&shape, 0), &policy("lru")).unwrap();
    let counts = play(&mut device, &mut ram, &[&[0, 1], &[0, 1]]);
    assert_eq!((counts[1].misses, counts[1].disk_reads, counts[1].disk_bytes), (2, 2, 200));
}

/// Runs a RAM policy below a random device cache, and checks each event's counts against the slots before and after it.
fn run_below_a_device(ram_policy: &PolicyChoice, seed: u64) -> RamCounts {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let sizes = (0..rng.random_range(2..=5)).map(|_| [0, 100, 100, 160][rng.random_range(0..4)]).collect();
    let shape = ModelShape::new(rng.random_range(4..=16), rng.random_range(1..=4), sizes);
    let mut lay_out = || Geometry::new(&shape, CacheSize::Bytes(rng.random_range(0..=shape.total_bytes())));
    let device_policy = policy(["lru", "foresight", "mixtral-offloading"][seed as usize % 3]);
    let mut device = Cache::new(lay_out(), &device_policy).unwrap();
    let geometry = lay_out();
    let mut ram = RamCache::new(geometry.clone(), ram_policy).unwrap();

    let mut total = RamCounts::default();
    for step in 0..60 {
        let tokens = if step % 3 == 0 { rng.random_range(1..=5) } else { 1 };
        let ids: Vec<_> = (0..tokens).map(|_| Some(rng.random_range(0..8))).collect();
        let mut choices = RandomChoices::new(&shape, tokens, &mut rng);
        choices.add_signals(&shape, &mut rng);
        let verdicts = random_verdicts(tokens, &mut rng);
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        for cache in [&mut device, ram.cache_mut()] {
            cache.set_requests(&[step / 20]);
            if step % 20 == 0 {
                cache.prefill(ids[0], (0..shape.layers()).map(|layer| choices.experts(0, layer)));
            }
            cache.begin_verifying_step(&ids, &is_draft);
        }
        for layer in shape.cached_layers() {
            let used = (0..tokens).flat_map(|token| choices.experts(token, layer));
            let used: BTreeSet<Key> = used.map(|&expert| geometry.key(layer, expert.into())).collect();
            let asked: Vec<Key> = used.into_iter().filter(|&key| !device.slots().contains(key)).collect();
            let held = asked.iter().filter(|&&key| ram.cache().slots().contains(key)).count();

            let prefetches = device.access_step(layer, &choices).prefetches;
            let counts = ram.access_step(layer, &choices, Some(&device));
            assert_eq!((counts.hits, counts.misses), (held as u64, (asked.len() - held) as u64), "{ram_policy}");
            assert!(counts.passed_through <= prefetches, "{ram_policy}");
            assert_eq!(counts.disk_reads, counts.misses + counts.prefetches + counts.passed_through, "{ram_policy}");
            assert!((100 * counts.disk_reads..=160 * counts.disk_reads).contains(&counts.disk_bytes), "{ram_policy}");
            total += counts;
        }
        device.end_verifying_step(&verdicts);
        ram.cache_mut().end_verifying_step(&verdicts);
    }
    total
}

#[test]
fn every_policy_works_below_a_device_cache() {
    let registry = Registry::builtin();
    for kind in registry.kinds().iter().filter(|kind| !kind.needs(Input::Future)) {
        for name in [kind.name().to_owned(), format!("{}:per-layer", kind.name())] {
            let hits: u64 = (0..12).map(|seed| run_below_a_device(&policy(&name), seed).hits).sum();
            assert!(hits > 0, "{name} never hit");
        }
    }
}

#[test]
fn a_header_gives_the_ram_cache_back_slot_for_slot() {
    let mut shape = ModelShape::new(8, 2, vec![100, 0, 300, 100, 70]);
    shape.pools[3] = None;
    for budget in (0..=4000).step_by(37) {
        let geometry = Geometry::new(&shape, CacheSize::Bytes(budget));
        let mut header = Header::new("", ModelShape::new(8, 2, shape.expert_bytes.clone()));
        header.ram = Some(RamSetup::new(&geometry, &policy("slru")));
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::new(file.reopen().unwrap(), &header).unwrap();
        writer.decode_step(&[0], &[None], &RandomChoices::new(&shape, 1, &mut ChaCha8Rng::seed_from_u64(0))).unwrap();

        let trace = Trace::read(file).unwrap();
        assert_eq!(trace.header(), &header);
        let bytes = trace.header().ram.as_ref().unwrap().bytes;
        assert_eq!(Geometry::new(&trace.header().ram_shape(), CacheSize::Bytes(bytes)).pools(), geometry.pools());
    }
}
