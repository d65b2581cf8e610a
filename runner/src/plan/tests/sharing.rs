//! The memory for several requests. In `medium()` a position takes 40 KiB.

use super::*;
use crate::CacheRam;

fn serving(devices: &[Described], context: usize, parallel: usize, cache_ram: CacheRam) -> Plan {
    let adjust = |options: &mut Options| {
        options.context = Some(context);
        options.parallel = parallel;
        options.cache_ram = cache_ram;
    };
    plan(medium(), devices, adjust).unwrap()
}

#[test]
fn a_gpu_has_one_whole_context_and_short_ones_that_cost_a_lone_request_next_to_nothing() {
    let devices = machine(16_000, 400e9, 20e9);
    let lone = serving(&devices, 32_768, 1, CacheRam::Bytes(0));
    assert!(lone.sharing().is_none());
    for parallel in [4, 64] {
        let shared = serving(&devices, 32_768, parallel, CacheRam::Bytes(0));
        let [lone_kv, kv] = [&lone, &shared].map(|plan| plan.memory()[1].kv_mib);
        assert!(lone_kv == 1280.0 && kv > lone_kv && kv <= lone_kv + 80.0 * (parallel - 1) as f64, "{kv}");
        assert!(shared.predicted_speed() >= 0.99 * lone.predicted_speed() && shared.fits_gpus());

        assert!(shared.holds_sequences(&[32_768, 2048]) && !shared.holds_sequences(&[32_768, 32_768]));
        let each = shared.sharing().unwrap().context_each;
        assert!(shared.holds_sequences(&vec![each; parallel]) && !shared.holds_sequences(&vec![each + 1; parallel]));
        assert!(!shared.holds_sequences(&vec![1; parallel + 1]));
    }
}

#[test]
fn the_cpu_shares_its_free_ram_between_requests_and_kept_conversations() {
    let with_free_mib = |spare_mib: u64, cache_ram| {
        let mut devices = machine(0, 400e9, 20e9);
        devices.truncate(1);
        let lone = serving(&devices, 32_768, 1, CacheRam::Bytes(0));
        devices[HOST].info.free_memory = Some(lone.layout.ram_when_full(&lone.outline) + (spare_mib << 20));
        serving(&devices, 32_768, 4, cache_ram)
    };
    let figures = |plan: Plan| plan.sharing().map(|sharing| (sharing.context_each, sharing.cache_ram_mib)).unwrap();
    assert_eq!(figures(with_free_mib(30_000, CacheRam::Auto)), (32_768, 8192.0));
    // Half of 2,560 MiB is a second context.
    assert_eq!(figures(with_free_mib(2560, CacheRam::Auto)), (16_384, 1280.0));
    assert_eq!(figures(with_free_mib(2560, CacheRam::Unlimited)), (8192, 2560.0));
    assert_warns(&with_free_mib(100, CacheRam::Bytes(200 << 20)), &["200 MiB", "100 MiB", "--cache-ram"]);
}
