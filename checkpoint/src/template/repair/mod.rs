//! Making a conversation fit a template that would refuse it, or leave a part of it out.
//!
//! Nothing is assumed about the template: it is tried. Each part that templates are known to drop gets a witness, a
//! word that shows in the output if the part does. Repairs are added, the mildest first, until the template takes the
//! conversation and none helps any more. Then those that were not needed are taken back. So a conversation that loses
//! nothing stays as it is, and a template still decides for itself which old thoughts to keep.

mod calls;
mod thoughts;
mod turns;
mod witness;

use minijinja::ErrorKind;
use serde_json::Value;

pub(super) use self::thoughts::thought_of;
use self::witness::{Losses, Witnesses};
use super::chat::Draft;
use super::{ChatTemplate, failure};
use crate::Result;

/// In the order in which they are carried out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Repair {
    FillGaps,
    ParseArguments,
    ArgumentsAsObjects,
    ArgumentsAsText,
    ThoughtOutOfContent,
    ThoughtAsReasoning,
    ThoughtAsThinking,
    ThoughtWithContent,
    OneCallPerTurn,
    ShortCallIds,
    ResultsAsUser,
    DeveloperAsSystem,
    JoinLeadingSystem,
    LateSystemToFront,
    LateSystemAsUser,
    SystemAsUser,
    UserIntoResult,
    JoinEqualRoles,
    NullBesideCalls,
}

/// The order in which they are tried.
const MILDEST_FIRST: [Repair; 18] = [
    Repair::FillGaps,
    Repair::ArgumentsAsObjects,
    Repair::ThoughtOutOfContent,
    Repair::ThoughtAsReasoning,
    Repair::ThoughtAsThinking,
    Repair::ThoughtWithContent,
    Repair::ShortCallIds,
    Repair::DeveloperAsSystem,
    Repair::JoinLeadingSystem,
    Repair::LateSystemAsUser,
    Repair::NullBesideCalls,
    Repair::OneCallPerTurn,
    Repair::JoinEqualRoles,
    Repair::LateSystemToFront,
    Repair::SystemAsUser,
    Repair::UserIntoResult,
    Repair::ArgumentsAsText,
    Repair::ResultsAsUser,
];

impl Repair {
    fn may_help(self, outcome: Outcome) -> bool {
        use Repair::*;
        let Outcome::Rendered(lost) = outcome else {
            // A template that refuses a tool's result has a reason, such as that no call came before it.
            // Null content is a cause of refusals, and never their cure.
            return self != ResultsAsUser && self != NullBesideCalls;
        };
        match self {
            DeveloperAsSystem | JoinLeadingSystem | LateSystemAsUser | LateSystemToFront | SystemAsUser => {
                lost.system > 0
            }
            ThoughtAsReasoning | ThoughtAsThinking | ThoughtWithContent => lost.thoughts + lost.content > 0,
            NullBesideCalls | OneCallPerTurn => lost.calls > 0,
            ResultsAsUser => lost.results > 0,
            _ => false,
        }
    }

    fn carry_out(self, draft: &mut Draft) {
        let messages = &mut draft.messages;
        match self {
            Self::FillGaps => calls::fill_gaps(draft),
            Self::ParseArguments => calls::parse_arguments(messages),
            Self::ArgumentsAsObjects => calls::arguments_as_objects(messages),
            Self::ArgumentsAsText => calls::arguments_as_text(messages),
            Self::ThoughtOutOfContent => thoughts::take_out_of_content(messages),
            Self::ThoughtAsReasoning => thoughts::copy_to(messages, &["reasoning_content", "reasoning"]),
            Self::ThoughtAsThinking => thoughts::copy_to(messages, &["thinking"]),
            Self::ThoughtWithContent => thoughts::join_with_content(messages),
            Self::OneCallPerTurn => calls::one_per_turn(messages),
            Self::NullBesideCalls => calls::null_for_empty_content(messages),
            Self::ShortCallIds => calls::shorten_ids(messages),
            Self::ResultsAsUser => turns::rename_role(messages, "tool", "user"),
            Self::DeveloperAsSystem => turns::rename_role(messages, "developer", "system"),
            Self::JoinLeadingSystem => turns::join_leading_system(messages),
            Self::LateSystemToFront => turns::late_system_to_front(messages),
            Self::LateSystemAsUser => turns::late_system_as_user(messages),
            Self::SystemAsUser => turns::system_as_user(messages),
            Self::UserIntoResult => turns::user_into_result(messages),
            Self::JoinEqualRoles => turns::join_equal_roles(messages),
        }
    }
}

/// How a template took a conversation. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Rendered(Losses),
    Refused,
}

fn carry_out(repairs: &[Repair], mut draft: Draft) -> Draft {
    let mut repairs = repairs.to_vec();
    // A template that wants text gets it as the client wrote it.
    if repairs.contains(&Repair::ArgumentsAsText) {
        repairs.retain(|repair| !matches!(repair, Repair::ParseArguments | Repair::ArgumentsAsObjects));
    }
    repairs.sort();
    for repair in repairs {
        repair.carry_out(&mut draft);
    }
    draft
}

/// A conversation with witnesses, to try repairs on.
struct Trial<'a> {
    template: &'a ChatTemplate,
    draft: Draft,
    witnesses: Witnesses,
    /// The repairs that are made whether they are needed or not.
    always: &'a [Repair],
}

impl Trial<'_> {
    fn outcome_of(&self, repairs: &[Repair]) -> Result<Outcome> {
        match self.template.run(&carry_out(&[self.always, repairs].concat(), self.draft.clone())) {
            Ok(prompt) => Ok(Outcome::Rendered(self.witnesses.missing_from(&prompt))),
            // No repair cures these, and each try would take as long again.
            Err(error) if matches!(error.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => Err(failure(error)),
            Err(_) => Ok(Outcome::Refused),
        }
    }

    /// None at all if the template refuses the conversation whatever is done, so that it says what is wrong with it.
    fn needed_repairs(&self) -> Result<Vec<Repair>> {
        let mut repairs = Vec::new();
        let mut best = self.outcome_of(&repairs)?;
        for repair in MILDEST_FIRST {
            // A user's turn that was made of a late system turn ends the thoughts before it, which is no choice of the
            // template's. Moving the system turn instead keeps them.
            let may_save_thoughts = repair == Repair::LateSystemToFront
                && repairs.contains(&Repair::LateSystemAsUser)
                && matches!(best, Outcome::Rendered(lost) if lost.thoughts > 0);
            if !repair.may_help(best) && !may_save_thoughts {
                continue;
            }
            let mut more = repairs.clone();
            more.push(repair);
            let mut outcome = self.outcome_of(&more)?;
            // A template shows that it wants arguments as text only once it prints the call.
            if repair == Repair::NullBesideCalls && outcome == Outcome::Refused {
                more.push(Repair::ArgumentsAsText);
                outcome = self.outcome_of(&more)?;
            }
            // A refusal may have several causes, so a repair that does not end it may still be needed.
            if outcome < best || best == Outcome::Refused {
                best = outcome;
                repairs = more;
            }
        }
        if best == Outcome::Refused {
            return Ok(Vec::new());
        }
        for index in (0..repairs.len()).rev() {
            let mut fewer = repairs.clone();
            fewer.remove(index);
            let outcome = self.outcome_of(&fewer)?;
            if outcome <= best {
                best = outcome;
                repairs = fewer;
            }
        }
        Ok(repairs)
    }
}

/// The conversation with the fewest changes that let the template print all that it can of it.
pub(super) fn repaired(template: &ChatTemplate, mut draft: Draft, translates: bool) -> Result<Draft> {
    // A template that prints any role would print this one, to a model that has never seen it.
    if translates && !template.source.contains("developer") {
        turns::rename_role(&mut draft.messages, "developer", "system");
    }
    if translates && template.source.contains("message.thinking") {
        thoughts::copy_in_place_of_empty_content(&mut draft.messages);
    }
    let always: &[Repair] = if translates { &[Repair::ParseArguments] } else { &[] };
    let mut with_witnesses = draft.clone();
    let witnesses = Witnesses::add_to(&mut with_witnesses.messages);
    let repairs = Trial { template, draft: with_witnesses, witnesses, always }.needed_repairs()?;
    Ok(carry_out(&[always, &repairs].concat(), draft))
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// Two texts as paragraphs.
fn joined(mut first: String, second: &str) -> String {
    if !first.is_empty() && !second.is_empty() {
        first.push_str("\n\n");
    }
    first + second
}
