//! The cause and the remedy, when the hub refuses a request.
//!
//! The codes and messages are those that `hf_raise_for_status` in huggingface_hub's `utils/_http.py` tells apart.

use reqwest::StatusCode;
use reqwest::header::HeaderMap;

use super::client::header;

const GIVE_A_TOKEN: &str = "give a token in HF_TOKEN or --hf-token";

/// Nothing, if the response does not say why.
pub(super) fn explain(status: StatusCode, headers: &HeaderMap, sent_token: bool) -> Option<String> {
    let code = header(headers, "x-error-code");
    let message = header(headers, "x-error-message");
    let explanation = match code {
        Some("GatedRepo") if sent_token => {
            "it is gated, and this token has no access; accept the terms on the model's page, and check that the \
             token in HF_TOKEN or --hf-token is that account's and may read gated repositories"
                .into()
        }
        Some("GatedRepo") => format!("it is gated; accept the terms on the model's page, and {GIVE_A_TOKEN}"),
        Some("RevisionNotFound") => "it has no branch named main; download it by other means, and give its path".into(),
        Some("EntryNotFound") => "the hub lists a file of it that it does not have; try again later".into(),
        _ if message == Some("Invalid credentials in Authorization header") => {
            format!("the hub rejects the token, which may have expired; run `hf auth login`, or {GIVE_A_TOKEN}")
        }
        _ if message == Some("Access to this resource is disabled.") => {
            "the hub has disabled this repository; choose another".into()
        }
        Some("RepoNotFound") => absent(sent_token),
        _ => match message {
            // To a stranger the hub answers 401 for a missing repository too, so as not to reveal private ones.
            _ if [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&status) => absent(sent_token),
            None if status == StatusCode::FORBIDDEN => absent(sent_token),
            Some(message) => format!("the hub answers {status}: {message}"),
            None => return None,
        },
    };
    Some(explanation)
}

fn absent(sent_token: bool) -> String {
    let remedy = if sent_token { "check that the token in HF_TOKEN or --hf-token may read it" } else { GIVE_A_TOKEN };
    format!(
        "it is no file here, and the hub has no such model or will not share it; check the spelling, or for a private \
         or gated model {remedy}"
    )
}
