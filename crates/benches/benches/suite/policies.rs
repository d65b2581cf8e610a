//! What each cache policy costs for one event.

use criterion::{Criterion, Throughput};
use hotseat_cache_policies::{Access, Cache, CacheSize, Geometry, ModelShape, Registry};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

const LAYERS: usize = 48;
const EXPERTS: u16 = 128;
const TOP_K: usize = 8;

pub(crate) fn all(criterion: &mut Criterion) {
    let (mut rng, ids) = (ChaCha8Rng::seed_from_u64(0), Vec::from_iter(0..EXPERTS));
    let mut event =
        |_| ids.choose_multiple_weighted(&mut rng, TOP_K, |&id| 1.0 / f64::from(id + 1)).unwrap().copied().collect();
    let events: Vec<Vec<u16>> = (0..500 * LAYERS).map(&mut event).collect();
    let shape = ModelShape::new(EXPERTS.into(), TOP_K, vec![1; LAYERS]);
    let (registry, mut group) = (Registry::builtin(), criterion.benchmark_group("policy"));
    group.throughput(Throughput::Elements(LAYERS as u64));
    for kind in registry.kinds() {
        let geometry = Geometry::new(&shape, CacheSize::Bytes(shape.total_bytes() / 4));
        let mut cache = Cache::new(geometry, &registry.resolve(kind.name()).unwrap()).unwrap();
        let mut tokens = events.chunks(LAYERS).cycle();
        group.bench_function(kind.name(), |bencher| {
            bencher.iter(|| {
                cache.begin_token(None);
                tokens
                    .next()
                    .unwrap()
                    .iter()
                    .enumerate()
                    .for_each(|(layer, experts)| _ = cache.access(&Access::new(layer, experts)));
            });
        });
    }
}
