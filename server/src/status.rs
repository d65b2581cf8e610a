//! What the worker says of its engine, and the forms in which routes give that.

use std::sync::Arc;

use hotseat_cache_policies::{Counts, MIB};
use hotseat_runner::{DiskTier, Engine, Signals, Stats};
use serde_json::{Value, json};

use crate::Text;
use crate::queue::Shared;
use crate::recent::Recent;

const BUILD: &str = concat!("hotseat ", env!("CARGO_PKG_VERSION"));

pub(crate) struct Status {
    pub(crate) model: usize,
    pub(crate) is_loaded: bool,
    pub(crate) text: Arc<Text>,
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
    pub(crate) devices: Vec<String>,
    pub(crate) policy: String,
    /// Whether a policy was swapped in since the last status. It may be the same one, which then starts afresh.
    pub(crate) follows_swap: bool,
    pub(crate) slots: usize,
    pub(crate) experts: usize,
    pub(crate) is_simulated: bool,
    pub(crate) allowance: Option<u64>,
    /// For each layer, its experts that are in the cache.
    pub(crate) resident: Vec<Vec<usize>>,
    /// The layers whose experts may be in the cache.
    pub(crate) cached_layers: Vec<usize>,
    /// Only a policy for which these suffice can be swapped in.
    pub(crate) signals: Signals,
    /// The cache's totals, counted as those of the shadows are.
    pub(crate) counts: Counts,
    pub(crate) shadows: Vec<(String, Counts)>,
    /// Present if experts stay on disk, behind a cache in RAM.
    pub(crate) disk_tier: Option<DiskTier>,
    pub(crate) stats: Stats,
    /// Empty until the status is published.
    pub(crate) recent: Recent,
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
            follows_swap: false,
            slots: plan.cache().slots(),
            experts: shape.experts,
            is_simulated: plan.is_simulated(),
            allowance: engine.allowance().bytes_per_token(),
            resident,
            cached_layers: shape.cached_layers().collect(),
            signals: engine.plan().signals(),
            counts: engine.cache_counts(),
            shadows: engine.shadows().map(|(policy, counts)| (policy.to_string(), counts)).collect(),
            disk_tier: plan.disk_tier(),
            stats: engine.stats(),
            recent: Recent::default(),
        }
    }

    /// Whether both are of one load of one model, so that the counters of the later go on from those of the earlier.
    pub(crate) fn is_of_same_load(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.text, &other.text)
    }

    pub(crate) fn resident_count(&self) -> usize {
        self.resident.iter().map(Vec::len).sum()
    }

    /// What the RAM cache is, and how it has done in decoding since the model was loaded.
    pub(crate) fn ram_cache(&self) -> Option<Value> {
        let tier = self.disk_tier.as_ref()?;
        let decode = &self.stats.decode;
        Some(json!({
            "policy": tier.policy,
            "slots": tier.slots,
            "experts": tier.experts,
            "cache_mib": tier.cache_mib,
            "hit_rate": decode.ram_hit_rate(),
            "disk_bytes": decode.disk_bytes,
        }))
    }

    /// The counters at the top level are those of decoding since the model was loaded, under whichever policies.
    pub(crate) fn cache(&self, shared: &Shared) -> Value {
        let shadow = |(policy, counts): &(String, Counts)| {
            json!({
                "policy": policy,
                "hits": counts.hits,
                "misses": counts.misses,
                "uploads": counts.uploads,
                "hit_rate": policy_hit_rate(counts),
                "policy_hit_rate": policy_hit_rate(counts),
            })
        };
        let live = shared.settings.policies.kinds().iter().filter(|kind| self.signals.suffice_for(kind));
        let own = json!({
            "policy": self.policy.split(':').next(),
            "resolved_policy": self.policy,
            "resident": self.resident_count(),
            "slots": self.slots,
            "simulated": self.is_simulated,
            "upload_mib": self.allowance.map(|bytes| bytes as f64 / MIB),
            "hit_rate": self.stats.decode.hit_rate(),
            "policy_hit_rate": self.stats.decode.policy_hit_rate(),
            "ram_cache": self.ram_cache(),
            "decode": self.stats.decode,
            "prefill": self.stats.prefill,
            "shadows": self.shadows.iter().map(shadow).collect::<Vec<_>>(),
            "recent": self.recent.comparison(self),
            "policies": live.map(|kind| kind.name()).collect::<Vec<_>>(),
        });
        crate::json::merged(own, json!(self.stats.decode))
    }

    pub(crate) fn properties(&self, shared: &Shared) -> Value {
        let name = shared.catalogue.name(self.model);
        let mut parameters = self.text.defaults.report();
        parameters["samplers"] = json!(crate::samplers::names_in_order());
        json!({
            "default_generation_settings": {"n_ctx": self.context, "params": parameters},
            "total_slots": self.text.parallel,
            "model_alias": name,
            "model_path": name,
            "chat_template": self.text.template.as_ref().map_or("", |template| template.source()),
            "modalities": {"vision": false, "audio": false},
            "devices": self.devices,
            "disk_tier": self.disk_tier,
            "build_info": BUILD,
        })
    }
}

/// A shadow uploads nothing, so every expert that its policy holds is a hit.
pub(crate) fn policy_hit_rate(shadow: &Counts) -> Option<f64> {
    (shadow.accesses() > 0).then(|| shadow.hits as f64 / shadow.accesses() as f64)
}

/// What `/props` gives while there is no model: the same fields, empty, as llama-server's router does.
pub(crate) fn properties_of_no_model() -> Value {
    json!({
        "default_generation_settings": {"n_ctx": 0, "params": {}},
        "total_slots": 1,
        "model_alias": "none",
        "model_path": "none",
        "chat_template": "",
        "modalities": {"vision": false, "audio": false},
        "devices": [],
        "disk_tier": null,
        "build_info": BUILD,
    })
}
