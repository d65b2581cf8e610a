//! What the forms of a KV cache save, and where they are not used.

use hotseat_backend_api::Extensions;

use super::*;

const MIB_BYTES: u64 = 1 << 20;

/// Three layers in four slide over 1,024 positions. A position takes 1 KiB in each layer.
fn sliding() -> Outline {
    let mut model = medium();
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.memory.kv_caches[0].window = (index % 4 < 3).then_some(1024);
    }
    model
}

/// DeepSeek's 576 numbers, of which 512 are also the value.
fn latent() -> Outline {
    let mut model = medium();
    for layer in &mut model.layers {
        layer.memory.kv_caches[0] = KvCache::new(16, 1, 576, 1);
        layer.memory.kv_caches[0].latent = Some(512);
    }
    model
}

/// A host and a card that claim every extension.
pub(super) fn modern_machine(free_mib: u64) -> Vec<Described> {
    let mut devices = machine(free_mib, 400e9, 20e9);
    for device in &mut devices {
        device.info.extensions = Extensions::ALL;
    }
    devices
}

fn with_rings(options: &mut Options) {
    options.swa_full = false;
    options.context = Some(32_768);
    options.micro_batch = Some(512);
}

fn kv_bytes(plan: &Plan) -> Vec<u64> {
    plan.layout.footprints.iter().map(|footprint| footprint.kv).collect()
}

#[test]
fn what_rings_free_becomes_cache() {
    let devices = modern_machine(11_300);
    let cached = |swa_full| {
        let adjust = |options: &mut Options| {
            with_rings(options);
            options.swa_full = swa_full;
            options.cpu_expert_layers = Some(usize::MAX);
            options.cache = Some(CacheBudget::Auto);
            options.on_miss = Some(OnMiss::Cpu);
        };
        plan(sliding(), &devices, adjust).unwrap()
    };
    let full = cached(true);
    let rings = cached(false);
    assert_eq!(kv_bytes(&full), [0, 40 * 32 * MIB_BYTES]);
    assert_eq!(kv_bytes(&rings), [0, 10 * 32 * MIB_BYTES + 30 * 1536 * 1024]);
    // 915 MiB are 493.1 experts of 1,900 KiB.
    assert!((493..=494).contains(&(rings.cache().slots() - full.cache().slots())));
    assert!(rings.to_string().contains("30 sliding layers keep 1536 positions, which saves 915 MiB"), "{rings}");
    assert!(!full.to_string().contains("sliding"));
}

#[test]
fn a_ring_grows_with_the_micro_batch_until_it_would_save_nothing() {
    let ring = |context, micro_batch| {
        let adjust = |options: &mut Options| {
            options.swa_full = false;
            options.context = Some(context);
            options.micro_batch = Some(micro_batch);
        };
        plan(sliding(), &modern_machine(11_300), adjust).unwrap().outline.layers[0].memory.kv_caches[0].ring
    };
    assert_eq!([ring(8192, 1), ring(8192, 2048), ring(3072, 2048)], [Some(1088), Some(3072), None]);
}

#[test]
fn rings_leave_room_for_a_longer_default_context() {
    let context = |swa_full| {
        let adjust = |options: &mut Options| {
            options.swa_full = swa_full;
            options.default_context = 32_768;
        };
        plan(sliding(), &modern_machine(2800), adjust).unwrap().context()
    };
    assert!(context(true) <= 16_384);
    assert_eq!(context(false), 32_768);
}

#[test]
fn the_context_that_a_refusal_suggests_is_the_longest_that_fits() {
    let attempt = |context| {
        plan(sliding(), &modern_machine(3000), |options| {
            with_rings(options);
            options.context = Some(context);
            options.gpu_layers = Some(99);
            options.cpu_expert_layers = Some(99);
        })
    };
    let refusal = attempt(131_072).unwrap_err();
    let (_, suggestion) = refusal.split_once("use about -c ").unwrap();
    let longest: usize = suggestion.split(' ').next().unwrap().parse().unwrap();
    assert!(attempt(longest).is_ok() && attempt(longest + 1).is_err(), "{refusal}");
}

#[test]
fn a_device_that_claims_nothing_keeps_whole_caches_and_refuses_q4_0() {
    let mut devices = modern_machine(11_300);
    devices[1].info.extensions = Extensions::default();
    let halved = |options: &mut Options| {
        with_rings(options);
        options.gpu_layers = Some(21);
        options.cpu_expert_layers = Some(99);
    };
    let on_host = 5 * 32 * MIB_BYTES + 15 * 1536 * 1024;
    assert_eq!(kv_bytes(&plan(sliding(), &devices, halved).unwrap()), [on_host, 20 * 32 * MIB_BYTES]);
    assert_eq!(kv_bytes(&plan(latent(), &devices, halved).unwrap()), [576, 1088].map(|dims| 20 * 32_768 * dims * 2));

    let refusal = plan(medium(), &devices, |options| options.value_type = DType::Q4_0).unwrap_err();
    assert!(refusal.contains("gpu0 has no q4_0 KV cache; use q8_0"), "{refusal}");
}

#[test]
fn latent_values_take_the_type_of_the_keys_with_a_warning() {
    let typed = |value_type| {
        let adjust = |options: &mut Options| {
            options.context = Some(1000);
            options.key_type = DType::Q4_0;
            options.value_type = value_type;
        };
        plan(latent(), &modern_machine(11_300), adjust).unwrap()
    };
    // 576 numbers are 18 blocks of 18 bytes.
    for value_type in [DType::Q4_0, DType::F16] {
        assert_eq!(kv_bytes(&typed(value_type)), [0, 40 * 1000 * 324]);
    }
    assert!(typed(DType::Q4_0).warnings.is_empty());
    assert_warns(&typed(DType::F16), &["they are q4_0 and not f16", "-ctk"]);
}
