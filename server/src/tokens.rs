//! Text to tokens and back, under llama-server's names and under vLLM's.
//!
//! vLLM's are those that `RemoteTokenizer` in lm-evaluation-harness's `lm_eval/utils.py` uses.

use serde::Serialize;
use serde_json::{Value, json};

use crate::Text;
use crate::fields::Fields;
use crate::refusal::{Refusal, Result};
use crate::status::Status;

/// The reply to `/tokenize`. It is no `Value`, in which each id would take 72 bytes.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Tokens {
    Ids { tokens: Vec<u32> },
    WithPieces { tokens: Vec<TokenWithPiece> },
}

#[derive(Serialize)]
pub(crate) struct TokenWithPiece {
    id: u32,
    piece: Spelling,
}

/// A token may be part of a character, and is then given as its bytes.
#[derive(Serialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Bytes(Vec<u8>),
}

pub(crate) fn tokenize(status: &Status, fields: &mut Fields) -> Result<Tokens> {
    let tokenizer = &status.text.tokenizer;
    let is_vllm = fields.raw("content").is_none() && fields.raw("prompt").is_some();
    let name = if is_vllm { "prompt" } else { "content" };
    let text: String = fields.require(name)?;
    // Clients ask this to find out that a text is too long, so it may be far longer than the context. The limit keeps
    // the work to seconds.
    let most_bytes = status.context.saturating_mul(8).max(4 << 20);
    if text.len() > most_bytes {
        let problem = format!("it is over the limit of {most_bytes} bytes; send it in pieces, or raise -c");
        return Err(Refusal::field(name, problem));
    }
    if fields.get("parse_special")? == Some(false) {
        return Err(Refusal::field("parse_special", "it is not supported, except as true"));
    }
    let adds_special = fields.get("add_special")?.or(fields.get("add_special_tokens")?).unwrap_or(is_vllm);
    let ids = if adds_special { tokenizer.encode_prompt(&text) } else { tokenizer.encode(&text) };
    let ids = ids.map_err(|error| Refusal::field(name, error))?;
    if fields.get("with_pieces")? != Some(true) {
        return Ok(Tokens::Ids { tokens: ids });
    }
    let with_piece = |id: u32| match String::from_utf8(tokenizer.spelling(id)) {
        Ok(text) => TokenWithPiece { id, piece: Spelling::Text(text) },
        Err(not_text) => TokenWithPiece { id, piece: Spelling::Bytes(not_text.into_bytes()) },
    };
    Ok(Tokens::WithPieces { tokens: ids.into_iter().map(with_piece).collect() })
}

pub(crate) fn detokenize(status: &Status, fields: &mut Fields) -> Result<Value> {
    let ids: Vec<u32> = fields.require("tokens")?;
    if let Some(id) = ids.iter().find(|&&id| id as usize >= status.vocabulary) {
        return Err(Refusal::field("tokens", format!("there is no token {id}")));
    }
    let bytes: Vec<u8> = ids.into_iter().flat_map(|id| status.text.tokenizer.spelling(id)).collect();
    let text = String::from_utf8_lossy(&bytes);
    Ok(json!({"content": text, "prompt": text}))
}

/// The reply to `/tokenizer_info`.
pub(crate) fn describe(text: &Text) -> Value {
    json!({
        "bos_token": text.bos_token,
        "eos_token": text.eos_token,
        "chat_template": text.template.as_ref().map(|template| template.source()),
    })
}
