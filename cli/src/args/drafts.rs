//! The options of speculative decoding.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hotseat_checkpoint::{Checkpoint, HeadOptions, HubOptions, Need, published_head};
use hotseat_runner::{DraftKind, DraftSources, Drafts};

use super::values::{number, within};
use super::{ModelArgs, WrongUsage};
use crate::console;

/// llama.cpp's longest draft, for which `--spec-synth-len` is worked out unless another is given.
const LLAMA_CPP_LONGEST: usize = 3;

/// What a command does with drafts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DraftUse {
    /// It makes them unless it is told not to.
    ByDefault,
    /// The same, but it only plans, and so needs only the files' headers.
    Planning,
    /// It makes them if it is told to.
    OnRequest,
    /// It needs the prediction head, and no other source.
    HeadOnly,
}

/// For each position in a draft, the chance that its token is accepted if those before it are.
#[derive(Clone)]
struct Chances(Vec<f64>);

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Drafts")]
pub(crate) struct DraftArgs {
    /// Where drafts come from: auto, none, or a list of draft-mtp (the model's prediction head), draft-simple (a draft
    /// model) and ngram (look-up in the context) [default: auto with -md, and in run, serve and plan without --trace]
    #[arg(long, value_name = "TYPES", value_parser = sources)]
    spec_type: Option<DraftSources>,
    /// Add look-up to the types that are named
    #[arg(long)]
    spec_default: bool,
    /// [-md] A draft model, or a prediction head in a file of its own
    #[arg(long, value_name = "FILE")]
    model_draft: Option<PathBuf>,
    /// [-hfd] The same from the hub, as owner/repo[:QUANT]; -md then names its file
    #[arg(long, value_name = "REPO")]
    hf_repo_draft: Option<String>,
    /// Run a draft model on the CPU, as -ngld 0 and -devd none do [default: on the device of the model's output]
    #[arg(long)]
    spec_draft_cpu: bool,
    /// The longest draft. With --deterministic a named type always drafts that many [default: 15; 7 for a recurrent model;
    /// 3 with --deterministic and a named type]
    #[arg(long, value_name = "N", value_parser = within(0, 255))]
    spec_draft_n_max: Option<usize>,
    /// End a draft before a guess of less confidence
    #[arg(long, value_name = "P", default_value = "0", value_parser = |text: &str| number(text, 1f32))]
    spec_draft_p_min: f32,
    /// For timing: accept drafts by chance, which makes the text meaningless. The nth rate is that of accepting n or more
    #[arg(long, value_name = "RATES", value_parser = rates, conflicts_with = "spec_synth_len")]
    spec_synth_rates: Option<Chances>,
    /// The same, by the tokens that a step with the longest draft yields on average
    #[arg(long, value_name = "TOKENS", value_parser = |text: &str| number(text, 256f64))]
    spec_synth_len: Option<f64>,
    /// Whether they are a preset's, whose model is served even if its drafts cannot be had.
    #[arg(skip)]
    pub(crate) are_optional: bool,
}

/// `/` parts the names too, since in `bench` a comma makes a sweep.
fn sources(list: &str) -> Result<DraftSources, &'static str> {
    let mut kinds = Vec::new();
    let mut has_auto = false;
    for name in list.to_lowercase().split([',', '/']).map(str::trim) {
        match name {
            "none" => return Ok(DraftSources::None),
            "auto" => has_auto = true,
            "draft-mtp" => kinds.push(DraftKind::PredictionHead),
            "draft-simple" => kinds.push(DraftKind::Model),
            name if name == "ngram" || name.starts_with("ngram-") => kinds.push(DraftKind::LookUp),
            _ => return Err("give auto, none, or a comma list of draft-mtp, draft-simple and ngram"),
        }
    }
    Ok(if has_auto { DraftSources::Auto } else { DraftSources::Named(kinds) })
}

/// llama.cpp's rates count from the start of a draft, so each is divided by the one before.
fn rates(list: &str) -> Result<Chances, &'static str> {
    let mut chances = Vec::new();
    let mut before = 1.0;
    for rate in list.split(',') {
        let rate =
            number(rate.trim(), before).map_err(|_| "give rates from 1 to 0 that never rise, as in 0.8,0.64,0.51")?;
        chances.push(if before > 0.0 { rate / before } else { 0.0 });
        before = rate;
    }
    Ok(Chances(chances))
}

/// The one chance for every position at which drafts of this length yield so many tokens a step.
fn chance_for(tokens: f64, length: usize) -> Result<f64, WrongUsage> {
    if !(1.0..=length as f64 + 1.0).contains(&tokens) {
        let most = length + 1;
        return Err(WrongUsage(format!("--spec-synth-len is {tokens}; give 1 to {most}, or raise --spec-draft-n-max")));
    }
    let yielded = |chance: f64| (0..=length).map(|drafts| chance.powi(drafts as i32)).sum::<f64>();
    let mut too_low = 0f64;
    let mut enough = 1f64;
    for _ in 0..f64::MANTISSA_DIGITS {
        let middle = too_low.midpoint(enough);
        if yielded(middle) < tokens { too_low = middle } else { enough = middle }
    }
    Ok(enough)
}

impl DraftArgs {
    /// The file that is read, if one is named.
    pub(crate) fn input(&self) -> Option<&Path> {
        self.model_draft.as_deref()
    }

    /// Whether any of the options is given, other than to say that there are no drafts.
    pub(crate) fn ask_for_drafts(&self) -> bool {
        self.sources(DraftUse::OnRequest) != DraftSources::None
    }

    fn sources(&self, usage: DraftUse) -> DraftSources {
        let has_file = self.model_draft.is_some() || self.hf_repo_draft.is_some();
        match (&self.spec_type, usage) {
            (_, DraftUse::HeadOnly) => DraftSources::Named(vec![DraftKind::PredictionHead]),
            (Some(DraftSources::Named(kinds)), _) if self.spec_default => {
                DraftSources::Named([kinds, &[DraftKind::LookUp][..]].concat())
            }
            (Some(sources), _) => sources.clone(),
            (None, DraftUse::OnRequest) if !has_file && !self.spec_default => DraftSources::None,
            (None, _) => DraftSources::Auto,
        }
    }

    /// What the options come to, without their files.
    pub(super) fn settings(&self, usage: DraftUse, is_deterministic: bool) -> Result<Drafts, WrongUsage> {
        let mut drafts = Drafts::default();
        drafts.sources = self.sources(usage);
        if drafts.sources == DraftSources::None || usage == DraftUse::HeadOnly {
            return Ok(drafts);
        }
        drafts.longest = self.spec_draft_n_max;
        drafts.model_on_cpu = self.spec_draft_cpu;
        drafts.least_confidence = self.spec_draft_p_min;
        drafts.fixed_length = is_deterministic && drafts.sources != DraftSources::Auto;
        if let Some(Chances(chances)) = &self.spec_synth_rates {
            drafts.longest.get_or_insert(chances.len());
            drafts.forced_acceptance.clone_from(chances);
        }
        if let Some(tokens) = self.spec_synth_len {
            let longest = *drafts.longest.get_or_insert(LLAMA_CPP_LONGEST);
            drafts.forced_acceptance = vec![chance_for(tokens, longest)?];
        }
        Ok(drafts)
    }

    /// Opens the files that `drafts` need, and fetches them if need be. `model` is absent if the checkpoint is synthetic.
    pub(super) fn open_files(
        &self,
        drafts: &mut Drafts,
        usage: DraftUse,
        model: Option<&ModelArgs>,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        let is_named = |kind| matches!(&drafts.sources, DraftSources::Named(kinds) if kinds.contains(&kind));
        let reads_file =
            drafts.sources == DraftSources::Auto || is_named(DraftKind::PredictionHead) || is_named(DraftKind::Model);
        if !reads_file {
            self.warn_of_unused(&drafts.sources);
            return Ok(());
        }
        let mut lookup = HeadOptions::default();
        lookup.hub = model.map(ModelArgs::hub_options).unwrap_or_default();
        lookup.insists = is_named(DraftKind::PredictionHead);
        lookup.is_for_outline = usage == DraftUse::Planning;

        drafts.file = self.open_file(&lookup).context("cannot open the file for drafts")?.map(Arc::new);
        if let Some(name) = model.and_then(|model| model.path().to_str())
            && drafts.wants_published_head(checkpoint)
        {
            drafts.published_head = published_head(name, &lookup, &console::file_progress()).map(Arc::new);
        }
        Ok(())
    }

    /// `of_model` is how the model's own head would be looked for.
    fn open_file(&self, of_model: &HeadOptions) -> Result<Option<Checkpoint>> {
        let file = self.model_draft.as_deref();
        let mut hub: HubOptions = of_model.hub.clone();
        hub.file = None;
        let name = match (&self.hf_repo_draft, file) {
            (None, None) => return Ok(None),
            (None, Some(path)) if path.exists() => return Ok(Some(Checkpoint::open(path)?)),
            (None, Some(path)) => path.to_string_lossy().into_owned(),
            (Some(repository), _) => {
                hub.file = file.map(|file| file.to_string_lossy().into_owned());
                repository.clone()
            }
        };
        let progress = console::file_progress();
        // As in llama.cpp, a repository's head goes before its model, unless only a model is wanted.
        let prefers_head = of_model.insists || !matches!(self.spec_type, Some(DraftSources::Named(_)));
        if prefers_head && self.hf_repo_draft.is_some() && hub.file.is_none() {
            let mut lookup = of_model.clone();
            lookup.hub = hub.clone();
            if let Some(head) = published_head(&name, &lookup, &progress) {
                return Ok(Some(head));
            }
        }
        Ok(Some(if of_model.is_for_outline {
            Checkpoint::outline_with(&name, &hub, &progress)?
        } else {
            Checkpoint::open(hotseat_checkpoint::locate_with(&name, Need::Everything, &hub, &progress)?)?
        }))
    }

    fn warn_of_unused(&self, sources: &DraftSources) {
        if self.model_draft.is_some() || self.hf_repo_draft.is_some() {
            console::warn_once("the draft model is not used, since --spec-type has neither draft-mtp nor draft-simple");
        }
        let has_settings = self.spec_draft_n_max.is_some()
            || self.spec_draft_p_min > 0.0
            || self.spec_synth_rates.is_some()
            || self.spec_synth_len.is_some();
        if has_settings && *sources == DraftSources::None {
            console::warn_once("there are no drafts, so their settings have no effect; --spec-type auto turns them on");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forced_acceptance_is_given_as_in_llama_cpp() {
        assert_eq!(rates("0.5, 0.25,0,0").unwrap().0, [0.5, 0.5, 0.0, 0.0]);
        assert!(rates("0.5,0.6").is_err());
        // 1 + 1/2 + 1/4 + 1/8
        assert!((chance_for(1.875, 3).unwrap() - 0.5).abs() < 1e-12);
        assert!(chance_for(4.5, 3).is_err());
    }
}
