//! The models on offer, and what the worker last said of each.

use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::Models;
use crate::queue::lock;
use crate::recent::Recent;
use crate::refusal::{Refusal, Result};
use crate::size::Capacity;
use crate::status::Status;

/// What is assumed of a model that is not loaded, and whose sizes are therefore unknown.
const UNKNOWN_MODEL: Capacity = Capacity { context: 1 << 18, vocabulary: 1 << 18 };

struct Entry {
    name: String,
    aliases: Vec<String>,
}

#[derive(Default)]
struct State {
    /// Whether the loading at the start is over, however it went.
    has_started: bool,
    /// Of the model that is loaded, or that was and will be again.
    status: Option<Arc<Status>>,
    loading: Option<usize>,
    /// For each model, why the last attempt to load it failed.
    failures: Vec<Option<String>>,
    /// Whether the last model was unloaded because its file could not be read. That file may be half written, or its
    /// disk gone for a while, so only a request has it loaded again, and a failure to do so is that request's alone.
    loads_only_on_request: bool,
}

/// Elsewhere a model is known by its index here.
pub(crate) struct Catalogue {
    entries: Vec<Entry>,
    state: Mutex<State>,
}

impl Catalogue {
    pub(crate) fn new(models: &dyn Models) -> Self {
        let entry = |name: String| Entry { aliases: models.aliases(&name), name };
        let entries: Vec<Entry> = models.names().into_iter().map(entry).collect();
        let state = State { failures: vec![None; entries.len()], ..State::default() };
        Self { entries, state: Mutex::new(state) }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn name(&self, model: usize) -> &str {
        &self.entries[model].name
    }

    /// The model that a request names. `None` stands for whichever is loaded, and a lone model answers to any name.
    pub(crate) fn find(&self, name: Option<&str>) -> Result<Option<usize>> {
        let Some(name) = name else { return Ok(None) };
        if name.is_empty() || self.entries.len() == 1 {
            return Ok(None);
        }
        let by_name = self.entries.iter().position(|entry| entry.name == name);
        let by_alias = self.entries.iter().position(|entry| entry.aliases.iter().any(|alias| alias == name));
        if let Some(model) = by_name.or(by_alias) {
            return Ok(Some(model));
        }
        let names: Vec<&str> = self.entries.iter().map(|entry| entry.name.as_str()).collect();
        Err(Refusal::new(StatusCode::NOT_FOUND, format!("there is no model `{name}`, only {}", names.join(", "))))
    }

    /// The model for a request that names none: the last that worked, or else the first.
    pub(crate) fn current(&self) -> usize {
        self.status().map_or(0, |status| status.model)
    }

    pub(crate) fn status(&self) -> Option<Arc<Status>> {
        lock(&self.state).status.clone()
    }

    pub(crate) fn failure(&self, model: usize) -> Option<String> {
        lock(&self.state).failures[model].clone()
    }

    pub(crate) fn loads_only_on_request(&self) -> bool {
        lock(&self.state).loads_only_on_request
    }

    pub(crate) fn require_started(&self) -> Result<()> {
        if lock(&self.state).has_started { Ok(()) } else { Err(Refusal::unavailable("Loading model")) }
    }

    /// The status, or a refusal that says why there is no model.
    pub(crate) fn require_status(&self) -> Result<Arc<Status>> {
        self.require_started()?;
        self.status().ok_or_else(|| self.no_model())
    }

    pub(crate) fn no_model(&self) -> Refusal {
        let mut message = "no model is loaded".to_owned();
        for failure in lock(&self.state).failures.iter().flatten() {
            message += &format!("; {failure}");
        }
        Refusal::unavailable(&message)
    }

    /// Sizes that cover whichever model a request turns out to name.
    pub(crate) fn largest_model(&self) -> Capacity {
        match self.status() {
            None => UNKNOWN_MODEL,
            Some(status) if self.entries.len() == 1 => {
                Capacity { context: status.context, vocabulary: status.vocabulary }
            }
            Some(status) => Capacity {
                context: status.context.max(UNKNOWN_MODEL.context),
                vocabulary: status.vocabulary.max(UNKNOWN_MODEL.vocabulary),
            },
        }
    }

    /// The entries of `/v1/models`. `aliases` and `status` are as llama-server's router gives them, but for `error`.
    pub(crate) fn list(&self, now: u64) -> Vec<Value> {
        let state = lock(&self.state);
        let mut list = Vec::new();
        for (model, entry) in self.entries.iter().enumerate() {
            let loaded = state.status.as_ref().filter(|status| status.is_loaded && status.model == model);
            let status = if loaded.is_some() {
                json!({"value": "loaded"})
            } else if state.loading == Some(model) {
                json!({"value": "loading"})
            } else if let Some(failure) = &state.failures[model] {
                json!({"value": "unloaded", "failed": true, "exit_code": 1, "error": failure})
            } else {
                json!({"value": "unloaded"})
            };
            list.push(json!({
                "id": entry.name,
                "aliases": entry.aliases,
                "object": "model",
                "created": now,
                "owned_by": "hotseat",
                "status": status,
                "meta": loaded.map(|status| json!({"n_ctx": status.context, "n_vocab": status.vocabulary})),
            }));
        }
        list
    }
}

/// What the worker says.
impl Catalogue {
    pub(crate) fn set_started(&self) {
        lock(&self.state).has_started = true;
    }

    pub(crate) fn set_loading(&self, model: usize) {
        lock(&self.state).loading = Some(model);
    }

    pub(crate) fn set_failed(&self, model: usize, failure: String) {
        let mut state = lock(&self.state);
        state.loading = None;
        state.failures[model] = Some(failure);
    }

    /// It lasts until a model has been loaded.
    pub(crate) fn load_only_on_request(&self) {
        lock(&self.state).loads_only_on_request = true;
    }

    /// The model that last worked will not come back by itself.
    pub(crate) fn clear_status(&self) {
        lock(&self.state).status = None;
    }

    pub(crate) fn publish(&self, mut status: Status) {
        let mut state = lock(&self.state);
        if let Some(earlier) = &state.status
            && earlier.is_of_same_load(&status)
        {
            status.recent = Recent::between(earlier, &status);
        }
        state.loading = None;
        state.failures[status.model] = None;
        state.loads_only_on_request &= !status.is_loaded;
        state.status = Some(Arc::new(status));
    }
}
