//! Scoring every token of a text that fits the context, and saving its logits.

use anyhow::Result;
use hotseat_runner::Engine;
use serde_json::json;

use super::logits::Prediction;
use super::statistics::Mean;
use crate::console;
use crate::files::Output;

/// The loss of each token but the first, given those before it. `file` gets the logits.
pub(super) fn losses(engine: &mut Engine, ids: &[u32], mut file: Option<Output>) -> Result<Mean> {
    if let Some(file) = &mut file {
        file.write(&logits_header(ids.len(), engine.vocabulary()))?;
    }
    let bar = console::bar("scoring", ids.len() as u64, "{pos} of {len} tokens");
    let mut losses = Mean::default();
    let mut targets = ids[1..].iter();
    engine.score(ids, |logits| {
        for row in logits.to_vec2::<f32>()? {
            if let Some(&target) = targets.next() {
                losses.add(Prediction::new(&row).loss(target));
            }
            if let Some(file) = &mut file {
                write_row(file, &row)?;
            }
            bar.inc(1);
        }
        anyhow::Ok(())
    })?;
    if let Some(file) = file {
        file.finish()?;
    }
    Ok(losses)
}

pub(super) fn save_draft_logits(engine: &mut Engine, ids: &[u32], mut file: Output) -> Result<()> {
    let rows = ids.len() - 1;
    file.write(&logits_header(rows, engine.vocabulary()))?;
    let bar = console::bar("drafting", rows as u64, "{pos} of {len} tokens");
    engine.score_drafts(ids, |logits| {
        for row in logits.to_vec2::<f32>()? {
            write_row(&mut file, &row)?;
            bar.inc(1);
        }
        anyhow::Ok(())
    })?;
    file.finish()
}

fn write_row(file: &mut Output, logits: &[f32]) -> Result<()> {
    file.write(&logits.iter().flat_map(|logit| logit.to_le_bytes()).collect::<Vec<u8>>())
}

/// The rows follow as they are computed, since all of them may not fit in memory.
fn logits_header(tokens: usize, vocabulary: usize) -> Vec<u8> {
    let bytes = tokens * vocabulary * size_of::<f32>();
    let header =
        json!({"logits": {"dtype": "F32", "shape": [tokens, vocabulary], "data_offsets": [0, bytes]}}).to_string();
    let len = header.len().next_multiple_of(8);
    [&(len as u64).to_le_bytes(), format!("{header:len$}").as_bytes()].concat()
}
