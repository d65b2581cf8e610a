//! What the page asks again and again. Each answer is made from one status, so that its parts agree.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use hotseat_cache_policies::PolicyKind;
use serde_json::{Value, json};

use crate::queue::Shared;
use crate::refusal::Result;
use crate::status::Status;

/// The page knows a restart by a change of this.
static PROCESS_ID: LazyLock<String> = LazyLock::new(super::random_id);

/// The models on offer, and the one that answers a request which names none.
pub(super) async fn server(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let catalogue = &shared.catalogue;
    Json(json!({
        "process": *PROCESS_ID,
        "has_started": catalogue.require_started().is_ok(),
        "models": catalogue.list(crate::answer::now()),
        "current": catalogue.status().map(|status| model(&status, &shared)),
    }))
}

fn model(status: &Status, shared: &Shared) -> Value {
    let template = status.text.template.as_ref();
    json!({
        "name": shared.catalogue.name(status.model),
        "fingerprint": status.text.fingerprint,
        "is_loaded": status.is_loaded,
        "context": status.context,
        "policy": status.policy,
        "slots": status.slots,
        "simulated": status.is_simulated,
        "has_think_tags": template.is_some_and(|template| template.source().contains("think>")),
        "defaults": status.properties(shared)["default_generation_settings"]["params"],
    })
}

/// All that the cache panel shows.
pub(super) async fn cache(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    let status = shared.catalogue.require_status()?;
    let live_kinds = shared.settings.policies.kinds().iter().filter(|kind| status.signals.suffice_for(kind));
    Ok(Json(json!({
        "model": shared.catalogue.name(status.model),
        "policy": status.policy,
        "kinds": live_kinds.map(policy_kind).collect::<Vec<_>>(),
        "slots": status.slots,
        "resident": status.resident_count(),
        "simulated": status.is_simulated,
        "ram_cache": status.ram_cache(),
        "tokens": status.stats.decode.tokens,
        "recent": status.recent.comparison(&status),
        "history": status.recent.history(&status),
        "map": {"experts": status.experts, "resident": status.resident, "cached_layers": status.cached_layers},
    })))
}

fn policy_kind(kind: &PolicyKind) -> Value {
    let mut parameters = Vec::new();
    for parameter in kind.parameters() {
        parameters.push(json!({
            "name": parameter.name,
            "default": parameter.default,
            "least": parameter.range.start(),
            "most": parameter.range.end(),
            "is_whole": parameter.whole,
            "help": parameter.help,
        }));
    }
    json!({"name": kind.name(), "summary": kind.summary(), "parameters": parameters})
}
