//! Which models a server offers: the one on its command line, or those of its presets and its folder.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Args, folder, names};
use crate::args::{self, Notices, Preset};
use crate::{App, files, session};

/// Of several models, one with bad options is still on offer, so that a request for it is told the cause.
pub(super) fn models(app: &App, args: &Args) -> Result<Vec<Preset>> {
    if !args.offers_several() {
        check_options(app, args)?;
        return Ok(vec![only_model(args)]);
    }
    if args.alias.is_some() {
        tracing::warn!("--alias is ignored, since there are several models; give a section `alias = NAME`");
    }
    let mut models = read_presets(args)?;
    let mut cache_states = Vec::new();
    for model in &mut models {
        let Ok(own) = &model.args else { continue };
        let checked = check_options(app, own).and_then(|()| claim_cache_state(own, &mut cache_states));
        if let Err(error) = checked {
            model.args = Err(format!("{error:#}"));
        }
    }
    drop_taken_aliases(&mut models);
    Ok(models)
}

fn only_model(args: &Args) -> Preset {
    let mut aliases = args.alias.as_deref().map(names).unwrap_or_default();
    let name = if aliases.is_empty() { name_of_model(args) } else { aliases.remove(0) };
    Preset { name, aliases, args: Ok(Box::new(args.clone())) }
}

/// The name of its file or folder, or else its name on the hub.
fn name_of_model(args: &Args) -> String {
    let model = args.engine.model.path();
    // A folder may be given as `.`, and a file in the hub's cache is a link to one that is named by its hash.
    let path = if model.is_file() { Some(model.into()) } else { model.canonicalize().ok() };
    let name = path.as_deref().and_then(|path| path.file_name());
    name.unwrap_or(model.as_os_str()).to_string_lossy().into_owned()
}

fn read_presets(args: &Args) -> Result<Vec<Preset>> {
    let in_folder = args.models_dir.as_deref().map(folder::models).transpose()?.unwrap_or_default();
    let mut notices = Notices::default();
    let Some(path) = &args.models_preset else {
        ensure!(!in_folder.is_empty(), "--models-dir has no GGUF file, and no folder with a model");
        return args::presets("", &in_folder, &args.inherited, &mut notices);
    };
    let presets = args::presets(&files::read_text(path)?, &in_folder, &args.inherited, &mut notices);
    notices.print(&format!("{}: ", path.display()));
    presets.with_context(|| path.display().to_string())
}

/// What can be checked without loading anything.
fn check_options(app: &App, args: &Args) -> Result<()> {
    let inputs = [&args.models_preset, &args.api_key_file, &args.chat.chat_template_file];
    session::prepare(app, &args.engine, &inputs, &[&args.cache_state])?;
    args.engine.policies(app, args.shadow.iter().map(String::as_str))?;
    args.chat.template()?;
    Ok(())
}

fn claim_cache_state(args: &Args, claimed: &mut Vec<PathBuf>) -> Result<()> {
    let Some(path) = &args.cache_state else { return Ok(()) };
    files::keep_apart([path], claimed.iter().map(PathBuf::as_path))
        .context("each model needs a cache-state of its own")?;
    claimed.push(path.clone());
    Ok(())
}

/// A name means one model: the section that has it, or else the first that gives it as an alias.
fn drop_taken_aliases(models: &mut [Preset]) {
    let mut taken: Vec<String> = models.iter().map(|model| model.name.clone()).collect();
    for model in models {
        for alias in std::mem::take(&mut model.aliases) {
            if !taken.contains(&alias) {
                taken.push(alias.clone());
                model.aliases.push(alias);
            } else if alias != model.name {
                tracing::warn!("[{}] cannot have the alias `{alias}`, which is taken", model.name);
            }
        }
    }
}
