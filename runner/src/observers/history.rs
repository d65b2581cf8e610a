//! What a policy has learnt, kept as what it learnt it from: the routing of the latest decode steps.
//!
//! So it serves any policy and any size of cache, and is stored as a trace.

use std::collections::VecDeque;
use std::io::{self, Write};

use hotseat_cache_policies::trace::{Header, Verdict, Writer};

use crate::routing::{RoutedTokens, Routing};

/// Enough for the policies to settle, and a second or two to replay.
const MOST_TOKENS: usize = 8192;

struct Step {
    /// One for each token.
    ids: Vec<Option<u32>>,
    /// Likewise.
    verdicts: Vec<Verdict>,
    routing: Routing,
}

#[derive(Default)]
pub(crate) struct History {
    /// The oldest first.
    steps: VecDeque<Step>,
    /// The number of tokens in them.
    tokens: usize,
}

impl History {
    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub(super) fn push(&mut self, tokens: &RoutedTokens, ids: &[Option<u32>], verdicts: &[Verdict]) {
        self.steps.push_back(Step { ids: ids.to_vec(), verdicts: verdicts.to_vec(), routing: tokens.to_routing() });
        self.tokens += ids.len();
        while self.tokens > MOST_TOKENS
            && let Some(oldest) = self.steps.pop_front()
        {
            self.tokens -= oldest.ids.len();
        }
    }

    /// Writes it as a trace of one request.
    pub(crate) fn write(&self, out: impl Write + Send + 'static, header: &Header) -> io::Result<()> {
        let mut writer = Writer::new(out, header)?;
        for Step { ids, verdicts, routing } in &self.steps {
            writer.verifying_step(&vec![0; ids.len()], ids, verdicts, &routing.of_rows(&(0..ids.len())))?;
        }
        Ok(())
    }
}
