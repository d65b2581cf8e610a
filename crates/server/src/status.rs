//! What the worker says of its engine, and the forms in which routes give that.

use std::fmt::Write;
use std::sync::Arc;

use hotseat_cache_policies::{Counts, Input, MIB};
use hotseat_runner::{Engine, Stats};
use serde_json::{Value, json};

use crate::Text;
use crate::queue::Shared;

pub(crate) struct Status {
    pub(crate) model: usize,
    pub(crate) is_loaded: bool,
    pub(crate) text: Arc<Text>,
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
    pub(crate) devices: Vec<String>,
    pub(crate) policy: String,
    pub(crate) slots: usize,
    pub(crate) experts: usize,
    pub(crate) is_simulated: bool,
    pub(crate) allowance: Option<u64>,
    /// For each layer, its experts that are in the cache.
    pub(crate) resident: Vec<Vec<usize>>,
    pub(crate) shadows: Vec<(String, Counts)>,
    pub(crate) stats: Stats,
}

impl Status {
    pub(crate) fn new(model: usize, engine: &Engine, text: &Arc<Text>) -> Self {
        let (plan, shape) = (engine.plan(), engine.plan().cache().shape());
        let mut resident = vec![Vec::new(); shape.layers()];
        engine.resident().for_each(|(layer, expert)| resident[layer].push(expert));
        Self {
            model,
            is_loaded: true,
            text: Arc::clone(text),
            context: plan.context(),
            vocabulary: engine.vocabulary(),
            devices: plan.devices().iter().map(|device| format!("{}: {}", device.id, device.name)).collect(),
            policy: engine.policy().to_string(),
            slots: plan.cache().slots(),
            experts: shape.experts,
            is_simulated: plan.is_simulated(),
            allowance: engine.allowance().bytes_per_token(),
            resident,
            shadows: engine.shadows().map(|(policy, counts)| (policy.to_string(), counts)).collect(),
            stats: engine.stats(),
        }
    }

    fn resident_count(&self) -> usize {
        self.resident.iter().map(Vec::len).sum()
    }

    /// The counters at the top level are those of decoding.
    pub(crate) fn cache(&self, shared: &Shared) -> Value {
        let shadow = |(policy, counts): &(String, Counts)| {
            let hit_rate = (counts.accesses() > 0).then(|| 1.0 - counts.miss_rate());
            json!({"policy": policy, "hits": counts.hits, "misses": counts.misses, "uploads": counts.uploads, "hit_rate": hit_rate})
        };
        let live = shared.settings.policies.kinds().iter().filter(|kind| !kind.needs(Input::Future));
        let own = json!({
            "policy": self.policy.split(':').next(),
            "resolved_policy": self.policy,
            "resident": self.resident_count(),
            "slots": self.slots,
            "simulated": self.is_simulated,
            "upload_mib": self.allowance.map(|bytes| bytes as f64 / MIB),
            "hit_rate": self.stats.decode.hit_rate(),
            "decode": self.stats.decode,
            "prefill": self.stats.prefill,
            "shadows": self.shadows.iter().map(shadow).collect::<Vec<_>>(),
            "policies": live.map(|kind| kind.name()).collect::<Vec<_>>(),
        });
        crate::json::merged(own, json!(self.stats.decode))
    }

    pub(crate) fn properties(&self, shared: &Shared) -> Value {
        let (defaults, name) = (&self.text.defaults, &shared.names[self.model]);
        let sampling = &defaults.sampling;
        let parameters = json!({
            "n_predict": defaults.most_tokens.map_or(-1, |most| most as i64),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repeat_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        });
        json!({
            "default_generation_settings": {"n_ctx": self.context, "params": parameters},
            "total_slots": 1,
            "model_alias": name,
            "model_path": name,
            "chat_template": self.text.template.as_ref().map_or("", |template| template.source()),
            "modalities": {"vision": false, "audio": false},
            "devices": self.devices,
            "build_info": concat!("hotseat ", env!("CARGO_PKG_VERSION")),
        })
    }

    /// In Prometheus's text format. What llama-server has too keeps its name, so that dashboards work.
    pub(crate) fn metrics(&self, shared: &Shared) -> String {
        let (timings, decode, [busy, waiting]) = (self.stats.timings(), self.stats.decode, shared.load());
        let mut text = String::new();
        let mut add = |name: &str, help: &str, samples: &[(String, f64)]| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            samples.iter().for_each(|(labels, value)| _ = writeln!(text, "{name}{labels} {value}"));
        };
        for (name, help, value) in [
            ("llamacpp:prompt_tokens_total", "Prompt tokens computed.", timings.prompt_n as f64),
            ("llamacpp:prompt_seconds_total", "The time that they took.", timings.prompt_ms / 1e3),
            ("llamacpp:prompt_tokens_seconds", "Their mean rate.", timings.prompt_per_second),
            ("llamacpp:tokens_predicted_total", "Tokens predicted.", timings.predicted_n as f64),
            ("llamacpp:tokens_predicted_seconds_total", "The time that they took.", timings.predicted_ms / 1e3),
            ("llamacpp:predicted_tokens_seconds", "Their mean rate.", timings.predicted_per_second),
            ("llamacpp:requests_processing", "Requests being answered.", busy as f64),
            ("llamacpp:requests_deferred", "Requests in the queue.", waiting as f64),
            ("hotseat_cache_hits_total", "Experts that a decode step found in their slots.", decode.hits as f64),
            ("hotseat_cache_late_total", "Those whose upload had not finished.", decode.late as f64),
            ("hotseat_cache_misses_total", "Those that the policy did not hold.", decode.misses as f64),
            ("hotseat_cache_uploads_total", "Experts sent to the cache.", decode.uploads as f64),
            ("hotseat_cache_upload_bytes_total", "Their size.", decode.upload_bytes as f64),
            ("hotseat_cache_resident", "Experts in the cache.", self.resident_count() as f64),
            ("hotseat_cache_slots", "The experts that it can hold.", self.slots as f64),
            (
                "hotseat_cache_simulated",
                "1 if it is only counted, there being no GPU.",
                u8::from(self.is_simulated).into(),
            ),
        ] {
            add(name, help, &[(String::new(), value)]);
        }
        let shadows = |count: fn(&Counts) -> u64| {
            Vec::from_iter(
                self.shadows.iter().map(|(policy, counts)| (format!("{{policy={policy:?}}}"), count(counts) as f64)),
            )
        };
        add("hotseat_shadow_hits_total", "What another policy would have hit.", &shadows(|counts| counts.hits));
        add("hotseat_shadow_misses_total", "What it would have missed.", &shadows(|counts| counts.misses));
        text
    }
}
