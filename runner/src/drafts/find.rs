//! Finding the sources that the options ask for in the files that they give, before anything is planned.

use hotseat_backend_api::DType;
use hotseat_checkpoint::Checkpoint;

use super::sources::check_vocabulary;
use super::{DraftKind, Drafts};
use crate::model::{Contents, Model};
use crate::plan::Outline;
use crate::{Error, Options, Result};

/// A prediction head is not among these, since it becomes part of the model.
#[derive(Default)]
pub(crate) struct FoundSources {
    pub(crate) looks_up: bool,
    pub(crate) model: Option<Outline>,
    pub(crate) warnings: Vec<String>,
}

struct Finder<'a> {
    checkpoint: &'a Checkpoint,
    model: &'a mut Model,
    drafts: &'a Drafts,
    kv_types: [DType; 2],
    found: FoundSources,
}

pub(crate) fn find_sources(checkpoint: &Checkpoint, model: &mut Model, options: &Options) -> Result<FoundSources> {
    let drafts = &options.drafts;
    let found = FoundSources { looks_up: drafts.allows(DraftKind::LookUp), ..FoundSources::default() };
    let mut finder = Finder { checkpoint, model, drafts, kv_types: [options.key_type, options.value_type], found };
    if let Some(file) = &drafts.file {
        finder.take_file(file)?;
    }
    // A draft model that the user has given stands in for the head, unless that is named too.
    let wants_head = drafts.names(DraftKind::PredictionHead) || finder.found.model.is_none();
    if drafts.allows(DraftKind::PredictionHead) && wants_head && finder.model.prediction_head.is_none() {
        finder.take_own_head()?;
    }
    if drafts.names(DraftKind::Model) && drafts.allows(DraftKind::Model) && drafts.file.is_none() {
        finder.found.warnings.push("draft-simple has no effect without a draft model; give one with -md".into());
    }
    Ok(finder.found)
}

impl Finder<'_> {
    /// A file that has both layers and a head serves as a head if that is allowed and suits the model.
    fn take_file(&mut self, file: &Checkpoint) -> Result<()> {
        let name = file.name();
        let may_be_head = self.drafts.allows(DraftKind::PredictionHead);
        let may_be_model = self.drafts.allows(DraftKind::Model);
        if !may_be_head && !may_be_model {
            self.found.warnings.push(format!("{name} is not used, since no source of drafts that is in use reads it"));
            return Ok(());
        }
        let naming_file = |cause: Error| Error::Options(format!("{name} cannot make drafts: {cause}"));
        let contents = match Contents::of(file) {
            // Such are the other kinds of head that llama.cpp runs. Doing without them changes no result.
            Err(Error::Unsupported(_)) => {
                let family = file.architecture()?;
                self.found.warnings.push(format!("{name} is not used, since drafts from `{family}` are not supported"));
                return Ok(());
            }
            contents => contents.map_err(naming_file)?,
        };
        if !contents.has_layers && !may_be_head {
            return Err(Error::Options(format!(
                "{name} is no whole model; if it is a head, use --spec-type draft-mtp"
            )));
        }
        if !contents.has_head && !may_be_model {
            return Err(Error::Options(format!(
                "{name} has no prediction head; for a model, use --spec-type draft-simple"
            )));
        }
        if !contents.has_layers || !may_be_model {
            return self.model.read_prediction_head(file, self.kv_types);
        }
        let prefers_head = may_be_head && !self.drafts.names(DraftKind::Model);
        if prefers_head && self.model.read_prediction_head(file, self.kv_types).is_ok() {
            return Ok(());
        }

        let defaults = Options::default();
        let draft_model = Model::read(file, [defaults.key_type, defaults.value_type]).map_err(naming_file)?;
        check_vocabulary(self.checkpoint, self.model.vocabulary(), file, draft_model.vocabulary())?;
        self.found.model = Some(Outline::new(name, &draft_model));
        Ok(())
    }

    /// A model runs without its head, so one that cannot be read stops it only if it was asked for by name.
    fn take_own_head(&mut self) -> Result<()> {
        let is_named = self.drafts.names(DraftKind::PredictionHead);
        let contents = Contents::of(self.checkpoint)?;
        let holder = if contents.has_head { Some(self.checkpoint) } else { self.drafts.published_head.as_deref() };
        match holder.map(|holder| self.model.read_prediction_head(holder, self.kv_types)) {
            Some(Err(cause)) if is_named => return Err(cause),
            Some(Err(cause)) => self.found.warnings.push(format!("the prediction head is left out: {cause}")),
            None if is_named => {
                let cause = if contents.may_have_head {
                    "the model's file has no prediction head in llama.cpp's or transformers' form; give one with -md"
                } else {
                    "no prediction head is supported for this family; --spec-type auto drafts by look-up"
                };
                self.found.warnings.push(format!("draft-mtp has no effect, since {cause}"));
            }
            Some(Ok(())) | None => {}
        }
        Ok(())
    }
}
