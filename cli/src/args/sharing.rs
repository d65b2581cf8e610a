//! The options for answering several requests at once, and for keeping their conversations.

use hotseat_runner::{CacheRam, Options};

use super::mebibytes;

const DEFAULT_PARALLEL: usize = 4;
const MOST_PARALLEL: usize = 1024;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Several requests")]
pub(crate) struct SharingArgs {
    /// [-np] Requests that are answered at once; -c is the limit of each. -1 is the default [default: 4]
    #[arg(long, value_name = "N")]
    parallel: Option<i32>,
    /// [-cram] RAM for conversations that are not running; 0 for none, -1 for all that is free [default: half of what
    /// is free, up to 8192]
    #[arg(long, value_name = "MIB", value_parser = cache_ram)]
    cache_ram: Option<CacheRam>,
}

fn cache_ram(text: &str) -> Result<CacheRam, &'static str> {
    match text.trim() {
        "-1" => Ok(CacheRam::Unlimited),
        word if word.eq_ignore_ascii_case("auto") => Ok(CacheRam::Auto),
        size => mebibytes(size).map(CacheRam::Bytes),
    }
}

impl SharingArgs {
    pub(crate) fn are_given(&self) -> bool {
        self.parallel.is_some() || self.cache_ram.is_some()
    }

    /// Sets the options as a server has them.
    pub(crate) fn apply(&self, options: &mut Options) {
        let asked = self.parallel.filter(|&count| count > 0).map_or(DEFAULT_PARALLEL, |count| count as usize);
        if asked > MOST_PARALLEL {
            tracing::warn!("at most {MOST_PARALLEL} requests are answered at once, not {asked}");
        }
        options.parallel = asked.min(MOST_PARALLEL);
        options.cache_ram = self.cache_ram.unwrap_or(CacheRam::Auto);
    }
}
