//! Guesses from a small model with the same vocabulary, which runs in an engine of its own.

use std::borrow::Cow;

use hotseat_checkpoint::Checkpoint;

use crate::plan::{DRAFT_MODEL_MICRO_BATCH, HOST};
use crate::{
    CacheBudget, Calibration, DraftRequest, DraftSource, Engine, Error, Guess, Options, Plan, Plugins, Result, Runner,
};

/// Models of one family pad their vocabularies differently, by up to this many ids. llama.cpp allows as many.
const MOST_PADDING: usize = 128;

pub(in crate::drafts) struct DraftModel {
    engine: Engine,
}

impl DraftModel {
    /// Loads it where the model's `plan` has left room for it.
    pub(in crate::drafts) fn load(
        file: &Checkpoint,
        plan: &Plan,
        plugins: &Plugins,
        options: &Options,
    ) -> Result<Self> {
        let device = plan.outline.drafts.model_device(&plan.layout.placement);
        let mut own = Options {
            device: Some(plan.devices[device].id.clone()),
            calibration: Calibration::Nominal,
            cache: Some(CacheBudget::Bytes(0)),
            context: Some(plan.context()),
            micro_batch: Some(DRAFT_MODEL_MICRO_BATCH),
            threads: options.threads,
            numa: options.numa,
            rope: options.rope,
            load_mode: options.load_mode,
            warm_up: options.warm_up,
            interrupt: options.interrupt.clone(),
            ..Options::default()
        };
        if device != HOST {
            own.gpu_layers = Some(usize::MAX);
            own.cpu_expert_layers = Some(0);
            own.threads = Some(1);
            // What is free by now includes the margin, which the model's plan has allowed for already.
            own.device_bytes = Some(plan.usable_bytes(device));
        }
        own.drafts.longest = Some(plan.longest_draft());
        let (runner, sequence) = Runner::load_with_sequence(file, plugins, &own).map_err(of_draft_model)?;
        Ok(Self { engine: Engine { runner, sequence, drafter: None } })
    }

    /// Readies the engine for a request, and returns its text. Padding that this model lacks becomes its first token.
    fn take_up<'a>(&mut self, request: &DraftRequest<'a>) -> Cow<'a, [u32]> {
        self.engine.set_interrupt(request.runner.interrupt.clone());
        let vocabulary = self.engine.vocabulary() as u32;
        if request.text.iter().all(|&token| token < vocabulary) {
            return request.text.into();
        }
        request.text.iter().map(|&token| if token < vocabulary { token } else { 0 }).collect()
    }
}

impl DraftSource for DraftModel {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        let text = self.take_up(request);
        let engine = &mut self.engine;
        let logits = if engine.sequence.is_recurrent() && request.guessed > 0 {
            // A recurrent state could not be cut back, so the guesses never join the sequence.
            engine.runner.logits_if(&mut engine.sequence, &text[text.len() - request.guessed..])
        } else {
            engine.truncate(engine.shared_with(&text).min(text.len() - 1));
            engine.prefill_rest(&text)
        };
        request.likeliest(&logits.map_err(of_draft_model)?)
    }

    fn read_prompt(&mut self, request: &mut DraftRequest) -> Result<()> {
        let text = self.take_up(request);
        self.engine.set_prompt(&text).map(drop).map_err(of_draft_model)
    }
}

/// A draft model's KV cache is always `F16`, so the remedy for the model's own overflow would not help.
fn of_draft_model(error: Error) -> Error {
    match error {
        Error::KvOverflow => {
            Error::Options("the draft model's keys or values are too large for its f16 KV cache; leave out -md".into())
        }
        other => other,
    }
}

/// Refuses a draft model whose ids mean something else than the model's. The sizes are those of their embeddings.
pub(in crate::drafts) fn check_vocabulary(
    model: &Checkpoint,
    size: usize,
    draft: &Checkpoint,
    draft_size: usize,
) -> Result<()> {
    let refuse = |difference: String| {
        Err(Error::Options(format!(
            "the draft model {} has another vocabulary than {}: {difference}; use a smaller model of the same family",
            draft.name(),
            model.name()
        )))
    };
    if size.abs_diff(draft_size) > MOST_PADDING {
        return refuse(format!("{draft_size} tokens against {size}"));
    }
    // A model that is run on bare ids has no tokenizer, and then only the sizes can be compared.
    let Ok(tokenizer) = model.tokenizer() else { return Ok(()) };
    let draft_tokenizer = draft.tokenizer()?;
    for id in 0..size.min(draft_size) as u32 {
        let spelling = tokenizer.spelling(id);
        let draft_spelling = draft_tokenizer.spelling(id);
        // GGUF names its padding, and `tokenizer.json` leaves it out.
        let is_padding = spelling.is_empty() || draft_spelling.is_empty();
        if spelling != draft_spelling && !is_padding {
            let [own, its] = [&spelling, &draft_spelling].map(|bytes| String::from_utf8_lossy(bytes));
            return refuse(format!("its token {id} is {its:?} and not {own:?}"));
        }
    }
    Ok(())
}
