//! The policies that need a signal, which a run records only on request.

use hotseat_cache_policies::trace::Trace;
use hotseat_cache_policies::{Input, PolicyChoice};

/// Each signal, with its name for `--signals`.
const SIGNALS: [(Input, &str); 2] = [(Input::Scores, "scores"), (Input::LookAhead, "look-ahead")];

/// The names of the signals that a policy needs and a trace lacks.
pub(crate) fn lacking<'a>(policy: &'a PolicyChoice, trace: &'a Trace) -> impl Iterator<Item = &'static str> + 'a {
    let is_lacking = |input| policy.kind().needs(input) && !trace.provides(input);
    SIGNALS.into_iter().filter(move |&(input, _)| is_lacking(input)).map(|(_, name)| name)
}

/// Whether a policy cannot be replayed at all for lack of a signal.
pub(crate) fn lacks_essential(policy: &PolicyChoice, trace: &Trace) -> bool {
    SIGNALS.into_iter().any(|(input, _)| !policy.kind().can_do_without(input) && !trace.provides(input))
}

/// One reason for leaving out some policies that each lack a signal, if there are any.
pub(crate) fn reason_to_leave_out<'a>(
    policies: impl Iterator<Item = &'a PolicyChoice>,
    trace: &Trace,
) -> Option<hotseat_cache_policies::Error> {
    let mut names = Vec::new();
    let mut signals = Vec::new();
    for policy in policies {
        names.push(policy.name());
        signals.extend(lacking(policy, trace));
    }
    let first = *signals.first()?;
    let signal = if signals.iter().all(|&signal| signal == first) { first } else { "all" };
    let them = if names.len() == 1 { "it" } else { "them" };
    let reason = format!("{}; record with `--signals {signal}` to compare {them}", names.join(", "));
    Some(hotseat_cache_policies::Error::Trace(reason))
}
