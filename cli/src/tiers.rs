//! What a run with a RAM cache found in each tier, and what it read from disk.

use hotseat_cache_policies::MIB;
use hotseat_runner::{Counters, Plan, Stats};

/// The disk's rate while a step needed a read that had not ended, if that ever was so.
pub(crate) fn awaited_gb_per_s(counters: &Counters) -> Option<f64> {
    let seconds = counters.disk_awaited_us as f64 / 1e6;
    (seconds > 0.0).then(|| counters.disk_awaited_bytes as f64 / 1e9 / seconds)
}

/// The summary's lines about the tiers. There are none without a RAM cache.
pub(crate) fn summary(plan: &Plan, stats: &Stats) -> Vec<String> {
    if plan.ram_cache().is_none() {
        return Vec::new();
    }
    let has_device_cache = plan.cache().slots() > 0 && !plan.is_simulated();
    let lines = [
        hits_by_tier(&stats.decode, has_device_cache).map(|hits| format!("tiers   {hits}")),
        reads(&stats.prefill).map(|reads| format!("disk    prefill {reads}")),
        reads(&stats.decode).map(|reads| format!("disk    decode {reads}")),
    ];
    lines.into_iter().flatten().collect()
}

fn hits_by_tier(decode: &Counters, has_device_cache: bool) -> Option<String> {
    // An expert whose upload is late is the device cache's, so the RAM cache is not asked for it.
    let in_vram = if has_device_cache { decode.hits + decode.late } else { 0 };
    let all = in_vram + decode.ram_hits + decode.ram_misses;
    if all == 0 {
        return None;
    }
    let share = |count: u64| format!("{:.1}%", 100.0 * count as f64 / all as f64);
    let vram = if has_device_cache { format!("{} in VRAM, ", share(in_vram)) } else { String::new() };
    let ram = share(decode.ram_hits);
    let disk = share(decode.ram_misses);
    Some(format!("of the {all} experts that decoding needed, {vram}{ram} in RAM, {disk} on disk"))
}

fn reads(counters: &Counters) -> Option<String> {
    if counters.disk_reads == 0 {
        return None;
    }
    let mut line = format!("read {} experts, {:.1} MiB", counters.disk_reads, counters.disk_bytes as f64 / MIB);
    if let Some(rate) = awaited_gb_per_s(counters) {
        let seconds = counters.disk_awaited_us as f64 / 1e6;
        line += &format!("; steps waited for reads during {seconds:.2} s, at {rate:.2} GB/s");
    }
    Some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tiers_share_all_accesses_and_a_simulated_cache_has_none() {
        let mut decode = Counters::default();
        decode.hits = 90;
        decode.late = 10;
        decode.ram_hits = 75;
        decode.ram_misses = 25;
        let three_tiers = "of the 200 experts that decoding needed, 50.0% in VRAM, 37.5% in RAM, 12.5% on disk";
        assert_eq!(hits_by_tier(&decode, true).unwrap(), three_tiers);
        let two_tiers = "of the 100 experts that decoding needed, 75.0% in RAM, 25.0% on disk";
        assert_eq!(hits_by_tier(&decode, false).unwrap(), two_tiers);
    }

    #[test]
    fn the_rate_is_that_of_the_awaited_bytes_alone() {
        let mut decode = Counters::default();
        decode.disk_reads = 2000;
        decode.disk_bytes = 4000 << 20;
        decode.disk_awaited_bytes = 3_000_000_000;
        decode.disk_awaited_us = 2_000_000;
        let want = "read 2000 experts, 4000.0 MiB; steps waited for reads during 2.00 s, at 1.50 GB/s";
        assert_eq!(reads(&decode).unwrap(), want);
    }
}
