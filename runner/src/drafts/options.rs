//! What a user may choose of drafts.

use std::sync::Arc;

use hotseat_checkpoint::Checkpoint;
use serde::Serialize;

use crate::model::Contents;
use crate::{Error, Result};

/// The most that [`Drafts::longest`] may be.
const LONGEST_EVER: usize = 255;

/// A source of drafts that is built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DraftKind {
    /// What followed the longest earlier occurrence of the text's end.
    LookUp,
    /// The model's own prediction head (MTP).
    PredictionHead,
    /// A small model with the same vocabulary, which is [`Drafts::file`].
    Model,
}

/// Where drafts come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftSources {
    /// Nowhere, unless a program [adds a source](crate::Engine::add_draft_source).
    #[default]
    None,
    /// Look-up, and whatever [`Drafts::file`] is, or else the model's own head. The plan may leave a head out.
    Auto,
    /// These, whatever they cost. For one that the model lacks, the plan has a warning.
    Named(Vec<DraftKind>),
}

/// Speculative decoding. On the CPU it changes no token, and on a GPU only as rounding does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Drafts {
    /// Where they come from.
    pub sources: DraftSources,
    /// A draft model, or a prediction head in a file of its own. One that does not suit the model is refused.
    pub file: Option<Arc<Checkpoint>>,
    /// A head that is published beside the model, for use if it has none. One that does not suit it gives a warning.
    pub published_head: Option<Arc<Checkpoint>>,
    /// Whether a draft model runs on the CPU. By default all of it goes on the device of the model's output.
    pub model_on_cpu: bool,
    /// The most tokens in a draft, up to 255. By default it is 15; 7 for a recurrent model, which keeps each one's
    /// inputs; and 3 with a fixed length.
    pub longest: Option<usize>,
    /// A draft ends before a guess whose [confidence](crate::Guess::confidence) is lower.
    pub least_confidence: f32,
    /// Whether to draft as many tokens as the first source has, and not as many as pay.
    pub fixed_length: bool,
    /// For each position in a draft, a chance that its token is accepted whatever the logits say. The last goes for all
    /// later positions. It makes the text meaningless, and serves for timing. By default there is none.
    pub forced_acceptance: Vec<f64>,
}

impl Drafts {
    /// Whether a [`published_head`](Self::published_head) would be used with this model, and so is worth fetching.
    pub fn wants_published_head(&self, model: &Checkpoint) -> bool {
        let lacks_head = || Contents::of(model).is_ok_and(|contents| contents.may_have_head && !contents.has_head);
        self.allows(DraftKind::PredictionHead) && self.file.is_none() && lacks_head()
    }

    pub(super) fn allows(&self, kind: DraftKind) -> bool {
        self.longest != Some(0) && (self.sources == DraftSources::Auto || self.names(kind))
    }

    pub(super) fn names(&self, kind: DraftKind) -> bool {
        matches!(&self.sources, DraftSources::Named(kinds) if kinds.contains(&kind))
    }

    /// With the sampled token, 15 and 7 fill whole [groups](crate::groups). 3 is llama.cpp's.
    pub(crate) fn usual_longest(&self, is_recurrent: bool) -> usize {
        if self.fixed_length {
            3
        } else if is_recurrent {
            7
        } else {
            15
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(longest) = self.longest.filter(|&longest| longest > LONGEST_EVER) {
            return Err(Error::Options(format!("the longest draft is {longest}; give 0 to {LONGEST_EVER}")));
        }
        if !(0.0..=1.0).contains(&self.least_confidence) {
            return Err(Error::Options(format!(
                "a draft's least confidence is {}; give 0 to 1",
                self.least_confidence
            )));
        }
        match self.forced_acceptance.iter().find(|&chance| !(0.0..=1.0).contains(chance)) {
            Some(chance) => Err(Error::Options(format!("a forced acceptance is {chance}; give 0 to 1"))),
            None => Ok(()),
        }
    }
}
