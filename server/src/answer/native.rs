//! A reply as llama-server's own `/completion` gives it.

use hotseat_runner::reply::Stop;
use serde_json::{Value, json};

use super::{Chunk, Form, Writer, common};
use crate::event::{Ending, Piece};

pub(super) struct Native {
    form: Form,
    model_name: String,
}

impl Native {
    pub(super) fn new(form: Form, model_name: &str) -> Self {
        Self { form, model_name: model_name.to_owned() }
    }

    fn response(&self, piece: &Piece) -> Value {
        let mut response = json!({
            "index": 0,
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
        common::add_stats(&mut response, &ending.stats);
        response
    }
}

impl Writer for Native {
    fn whole(&mut self, ending: &Ending) -> Value {
        self.last_response(&ending.rest, ending)
    }

    fn piece(&mut self, piece: &Piece) -> Vec<Chunk> {
        vec![self.response(piece).into()]
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        // The rest is sent even if it has no text, since it may have tokens.
        vec![self.response(&ending.rest).into(), self.last_response(&Piece::default(), ending).into()]
    }
}
