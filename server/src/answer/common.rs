//! The fields that are the same in every API's response.

use std::hash::{BuildHasher, RandomState};

use hotseat_runner::Stats;
use serde_json::{Value, json};

use crate::logprobs::{Logprobs, Scored};

/// Sixteen hexadecimal digits.
pub(super) fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// Adds llama-server's `timings`, and the request's counters of the expert cache.
pub(super) fn add_stats(response: &mut Value, stats: &Stats) {
    response["timings"] = json!(stats.timings());
    response["cache"] = json!({"decode": stats.decode, "prefill": stats.prefill});
}

/// A list with an entry for each token of a reply, which has the likeliest at that place in `top_logprobs`.
pub(super) fn logprob_list(logprobs: &[Logprobs]) -> Value {
    let mut list = Vec::new();
    for place in logprobs {
        let mut entry = logprob_entry(&place.chosen);
        entry["top_logprobs"] = place.top.iter().map(logprob_entry).collect();
        list.push(entry);
    }
    list.into()
}

fn logprob_entry(scored: &Scored) -> Value {
    json!({"id": scored.token, "token": scored.text(), "bytes": scored.bytes, "logprob": scored.logprob})
}
