//! A reply as llama-server's own `/completion` and `/infill` give it.

use std::collections::BTreeMap;

use hotseat_runner::reply::Stop;
use serde_json::{Value, json};

use super::{Chunk, Form, Writer, common};
use crate::event::{Ending, Piece};

pub(super) struct Native {
    form: Form,
    model_name: String,
    /// Unless the request is streamed, the responses for the replies that have ended, by their index.
    ended: BTreeMap<usize, Value>,
}

impl Native {
    pub(super) fn new(form: Form, model_name: &str) -> Self {
        Self { form, model_name: model_name.to_owned(), ended: BTreeMap::new() }
    }

    fn response(&self, piece: &Piece) -> Value {
        let mut response = json!({
            "index": piece.choice,
            "id_slot": 0,
            "model": self.model_name,
            "content": piece.content(),
            "tokens": piece.tokens,
            "stop": false,
        });
        if self.form.shows_logprobs(piece) {
            response["completion_probabilities"] = common::logprob_list(&piece.logprobs);
        }
        response
    }

    /// A response that also says why the reply stopped, and what it took.
    fn last_response(&self, piece: &Piece, ending: &Ending) -> Value {
        let timings = ending.stats.timings();
        let stop_type = match ending.stop {
            Stop::EndToken(_) => "eos",
            Stop::String(_) => "word",
            _ => "limit",
        };
        let stopping_word = if let Stop::String(word) = &ending.stop { word } else { "" };

        let mut response = self.response(piece);
        response["stop"] = true.into();
        response["tokens_predicted"] = timings.predicted_n.into();
        response["tokens_evaluated"] = ending.prompt_tokens.into();
        response["tokens_cached"] = timings.cache_n.into();
        response["stop_type"] = stop_type.into();
        response["stopping_word"] = stopping_word.into();
        response["truncated"] = (ending.stop == Stop::ContextFull).into();
        if let Some(recap) = &ending.recap {
            if recap.is_prompt_truncated {
                response["truncated"] = true.into();
            }
            response["prompt"] = recap.prompt.as_str().into();
            response["generation_settings"] = recap.generation_settings.clone();
            response["has_new_line"] = recap.has_new_line.into();
        }
        common::add_stats(&mut response, &ending.stats);
        if self.form.response_fields.is_empty() { response } else { select(&response, &self.form.response_fields) }
    }
}

/// The fields at paths such as `timings/prompt_n`, each under its whole path. A path that leads nowhere is left out.
fn select(response: &Value, paths: &[String]) -> Value {
    let mut selected = json!({});
    for path in paths {
        if selected.get(path).is_none()
            && let Some(value) = path.split('/').try_fold(response, |object, key| object.get(key))
        {
            selected[path] = value.clone();
        }
    }
    selected
}

impl Writer for Native {
    fn end_choice(&mut self, ending: &Ending) -> Vec<Chunk> {
        if self.form.is_stream {
            return self.end(ending);
        }
        self.ended.insert(ending.rest.choice, self.last_response(&ending.rest, ending));
        Vec::new()
    }

    /// Several replies make a list.
    fn whole(&mut self, ending: &Ending) -> Value {
        if self.ended.is_empty() {
            return self.last_response(&ending.rest, ending);
        }
        self.end_choice(ending);
        std::mem::take(&mut self.ended).into_values().collect()
    }

    fn piece(&mut self, piece: &Piece) -> Vec<Chunk> {
        vec![self.response(piece).into()]
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        // The rest is sent even if it has no text, since it may have tokens.
        vec![self.response(&ending.rest).into(), self.last_response(&ending.rest.emptied(), ending).into()]
    }
}
