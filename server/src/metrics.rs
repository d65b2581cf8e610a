//! `/metrics`, in Prometheus's text format. What llama-server has too keeps its name, so that dashboards work.

use hotseat_cache_policies::Counts;
use prometheus::{Counter, Gauge, GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};

use crate::queue::Shared;
use crate::status::{Status, policy_hit_rate};

/// The figures at this moment. With no model, there are only the server's own.
pub(crate) fn text(shared: &Shared) -> Result<String> {
    let traffic = shared.traffic();
    let status = shared.catalogue.status();
    let is_loaded = status.as_ref().is_some_and(|status| status.is_loaded);

    let scrape = Scrape::default();
    scrape.gauge("llamacpp:requests_processing", "Requests being answered.", traffic.answering as f64)?;
    scrape.gauge("llamacpp:requests_deferred", "Requests in the queue.", traffic.waiting as f64)?;
    scrape.gauge("hotseat_model_loaded", "1 if a model is loaded.", is_loaded.into())?;
    if let Some(status) = &status {
        scrape.add_speeds(status)?;
        scrape.add_drafts(status)?;
        scrape.add_cache(status)?;
        scrape.add_disk_tier(status)?;
        scrape.add_shadows(&status.shadows)?;
    }
    scrape.text()
}

/// The metrics of one answer. The engine keeps the running totals, so each answer fills a new registry with them.
#[derive(Default)]
struct Scrape {
    registry: Registry,
}

impl Scrape {
    fn add_speeds(&self, status: &Status) -> Result<()> {
        let timings = status.stats.timings();
        let prompt_seconds = timings.prompt_ms / 1e3;
        self.counter("llamacpp:prompt_tokens_total", "Prompt tokens computed.", timings.prompt_n as f64)?;
        self.counter("llamacpp:prompt_seconds_total", "Seconds spent on prompt tokens.", prompt_seconds)?;
        self.gauge("llamacpp:prompt_tokens_seconds", "Mean prompt tokens a second.", timings.prompt_per_second)?;

        let predicted_seconds = timings.predicted_ms / 1e3;
        let predicted_rate = timings.predicted_per_second;
        self.counter("llamacpp:tokens_predicted_total", "Tokens predicted.", timings.predicted_n as f64)?;
        self.counter("llamacpp:tokens_predicted_seconds_total", "Seconds spent predicting.", predicted_seconds)?;
        self.gauge("llamacpp:predicted_tokens_seconds", "Mean predicted tokens a second.", predicted_rate)
    }

    fn add_drafts(&self, status: &Status) -> Result<()> {
        let stats = status.stats;
        for (name, help, total) in [
            ("llamacpp:spec_decode_num_draft_tokens_total", "Drafted tokens that were verified.", stats.drafted),
            ("llamacpp:spec_decode_num_accepted_tokens_total", "Drafted tokens that were accepted.", stats.accepted),
            ("llamacpp:spec_decode_num_drafts_total", "Decode steps that verified a draft.", stats.verifying_steps),
        ] {
            self.counter(name, help, total as f64)?;
        }
        Ok(())
    }

    fn add_cache(&self, status: &Status) -> Result<()> {
        let decode = status.stats.decode;
        for (name, help, total) in [
            ("hotseat_cache_hits_total", "Experts that a decode step found in their slots.", decode.hits),
            ("hotseat_cache_late_total", "Experts that a decode step found still being uploaded.", decode.late),
            ("hotseat_cache_misses_total", "Experts that a decode step did not find in the cache.", decode.misses),
            ("hotseat_cache_uploads_total", "Experts sent to the cache.", decode.uploads),
            ("hotseat_cache_upload_bytes_total", "Bytes of experts sent to the cache.", decode.upload_bytes),
        ] {
            self.counter(name, help, total as f64)?;
        }
        if let Some(rate) = decode.policy_hit_rate() {
            let help = "The share of experts that the policy held, late or not. Compare the shadows' with this.";
            self.gauge("hotseat_cache_policy_hit_rate", help, rate)?;
        }
        self.gauge("hotseat_cache_resident", "Experts in the cache.", status.resident_count() as f64)?;
        self.gauge("hotseat_cache_slots", "Experts that the cache can hold.", status.slots as f64)?;
        let help = "1 if the cache is only counted, there being no GPU.";
        self.gauge("hotseat_cache_simulated", help, status.is_simulated.into())
    }

    /// There are none of these unless experts stay on disk. Reads count in prefill too, and hits in decoding only.
    fn add_disk_tier(&self, status: &Status) -> Result<()> {
        let Some(tier) = &status.disk_tier else { return Ok(()) };
        let decode = status.stats.decode;
        let mut both = decode;
        both += status.stats.prefill;
        for (name, help, total) in [
            ("hotseat_ram_cache_hits_total", "Experts that a decode step found in RAM.", decode.ram_hits),
            ("hotseat_ram_cache_misses_total", "Experts that a decode step found only on disk.", decode.ram_misses),
            ("hotseat_disk_reads_total", "Experts that the disk was asked for.", both.disk_reads),
            ("hotseat_disk_read_bytes_total", "Bytes of experts read from disk.", both.disk_bytes),
            ("hotseat_disk_awaited_bytes_total", "Bytes read while a step needed a read.", both.disk_awaited_bytes),
        ] {
            self.counter(name, help, total as f64)?;
        }
        let awaited_seconds = both.disk_awaited_us as f64 / 1e6;
        self.counter("hotseat_disk_awaited_seconds_total", "Seconds in which a step needed a read.", awaited_seconds)?;
        self.gauge("hotseat_ram_cache_slots", "Experts that the RAM cache can hold.", tier.slots as f64)
    }

    /// A shadow is a policy that sees the same routing as the cache's own, and is only counted.
    fn add_shadows(&self, shadows: &[(String, Counts)]) -> Result<()> {
        let hits =
            self.counter_by_policy("hotseat_shadow_hits_total", "Experts that another policy would have hit.")?;
        let misses =
            self.counter_by_policy("hotseat_shadow_misses_total", "Experts that another policy would have missed.")?;
        let help = "The share of experts that another policy would have held.";
        let rates = GaugeVec::new(Opts::new("hotseat_shadow_policy_hit_rate", help), &["policy"])?;
        self.registry.register(Box::new(rates.clone()))?;
        for (index, (policy, counts)) in shadows.iter().enumerate() {
            // A policy that is shadowed twice is one series, and must not be counted twice.
            if shadows[..index].iter().any(|(earlier, _)| earlier == policy) {
                continue;
            }
            hits.with_label_values(&[policy]).inc_by(counts.hits);
            misses.with_label_values(&[policy]).inc_by(counts.misses);
            if let Some(rate) = policy_hit_rate(counts) {
                rates.with_label_values(&[policy]).set(rate);
            }
        }
        Ok(())
    }

    fn counter(&self, name: &str, help: &str, total: f64) -> Result<()> {
        let counter = Counter::new(name, help)?;
        counter.inc_by(total);
        self.registry.register(Box::new(counter))
    }

    fn counter_by_policy(&self, name: &str, help: &str) -> Result<IntCounterVec> {
        let counters = IntCounterVec::new(Opts::new(name, help), &["policy"])?;
        self.registry.register(Box::new(counters.clone()))?;
        Ok(counters)
    }

    fn gauge(&self, name: &str, help: &str, value: f64) -> Result<()> {
        let gauge = Gauge::new(name, help)?;
        gauge.set(value);
        self.registry.register(Box::new(gauge))
    }

    fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shadow_is_one_series() {
        let shadow = |policy: &str, hits| {
            let mut counts = Counts::default();
            counts.hits = hits;
            (policy.to_owned(), counts)
        };
        let scrape = Scrape::default();
        scrape.add_shadows(&[shadow("lru", 3), shadow("slru:protected=0.8", 5), shadow("lru", 3)]).unwrap();
        let want = "# TYPE hotseat_shadow_hits_total counter\n\
                    hotseat_shadow_hits_total{policy=\"lru\"} 3\n\
                    hotseat_shadow_hits_total{policy=\"slru:protected=0.8\"} 5\n#";
        let text = scrape.text().unwrap();
        assert!(text.contains(want), "{text}");
    }
}
