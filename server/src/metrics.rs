//! `/metrics`, in Prometheus's text format. What llama-server has too keeps its name, so that dashboards work.

use std::fmt::Write;

use hotseat_cache_policies::Counts;

use crate::queue::Shared;
use crate::status::Status;

#[derive(Default)]
struct Metrics(String);

impl Metrics {
    fn describe(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn add(&mut self, name: &str, help: &str, value: f64) {
        self.describe(name, help);
        _ = writeln!(self.0, "{name} {value}");
    }

    fn add_for_each_shadow(&mut self, name: &str, help: &str, status: &Status, count: fn(&Counts) -> u64) {
        self.describe(name, help);
        for (policy, counts) in &status.shadows {
            _ = writeln!(self.0, "{name}{{policy={policy:?}}} {}", count(counts));
        }
    }

    fn add_model(&mut self, status: &Status) {
        let timings = status.stats.timings();
        let decode = status.stats.decode;
        for (name, help, value) in [
            ("llamacpp:prompt_tokens_total", "Prompt tokens computed.", timings.prompt_n as f64),
            ("llamacpp:prompt_seconds_total", "The time that they took.", timings.prompt_ms / 1e3),
            ("llamacpp:prompt_tokens_seconds", "Their mean rate.", timings.prompt_per_second),
            ("llamacpp:tokens_predicted_total", "Tokens predicted.", timings.predicted_n as f64),
            ("llamacpp:tokens_predicted_seconds_total", "The time that they took.", timings.predicted_ms / 1e3),
            ("llamacpp:predicted_tokens_seconds", "Their mean rate.", timings.predicted_per_second),
            ("hotseat_cache_hits_total", "Experts that a decode step found in their slots.", decode.hits as f64),
            ("hotseat_cache_late_total", "Those whose upload had not finished.", decode.late as f64),
            ("hotseat_cache_misses_total", "Those that the policy did not hold.", decode.misses as f64),
            ("hotseat_cache_uploads_total", "Experts sent to the cache.", decode.uploads as f64),
            ("hotseat_cache_upload_bytes_total", "Their size.", decode.upload_bytes as f64),
            ("hotseat_cache_resident", "Experts in the cache.", status.resident_count() as f64),
            ("hotseat_cache_slots", "The experts that it can hold.", status.slots as f64),
            ("hotseat_cache_simulated", "1 if it is only counted, there being no GPU.", status.is_simulated.into()),
        ] {
            self.add(name, help, value);
        }
        let hits = |counts: &Counts| counts.hits;
        let misses = |counts: &Counts| counts.misses;
        self.add_for_each_shadow("hotseat_shadow_hits_total", "What another policy would have hit.", status, hits);
        self.add_for_each_shadow("hotseat_shadow_misses_total", "What it would have missed.", status, misses);
    }
}

/// With no model, there are only the server's own figures.
pub(crate) fn text(shared: &Shared) -> String {
    let traffic = shared.traffic();
    let status = shared.catalogue.status();
    let is_loaded = status.as_ref().is_some_and(|status| status.is_loaded);
    let mut metrics = Metrics::default();
    metrics.add("llamacpp:requests_processing", "Requests being answered.", traffic.answering as f64);
    metrics.add("llamacpp:requests_deferred", "Requests in the queue.", traffic.waiting as f64);
    metrics.add("hotseat_model_loaded", "1 if a model is loaded.", is_loaded.into());
    if let Some(status) = &status {
        metrics.add_model(status);
    }
    metrics.0
}
