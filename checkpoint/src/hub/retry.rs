//! How long to wait before a request is made again, and when to give up.

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::header::HeaderMap;

use super::client::header;

/// The most that one request waits in all. The hub counts requests in windows of five minutes; this covers two.
const LONGEST_WAIT: Duration = Duration::from_secs(11 * 60);

/// A failure that may pass. `asked` is the wait that the server asked for, if it did.
#[derive(Clone, Copy)]
pub(super) enum Setback {
    RateLimit {
        asked: Option<Duration>,
    },
    /// A server's error, or a broken connection.
    Fault {
        asked: Option<Duration>,
    },
    /// A timeout, which has taken long already.
    Silence,
}

/// The attempts at one request so far.
#[derive(Default)]
pub(super) struct Retries {
    count: u32,
    waited: Duration,
}

impl Retries {
    /// The wait before the next attempt: as long as was asked, and at least 1, 2, 4 … seconds. The error is the remedy.
    pub(super) fn next_wait(&mut self, setback: Setback) -> Result<Duration, String> {
        let most_retries = match setback {
            Setback::RateLimit { .. } => 6,
            Setback::Fault { .. } => 4,
            Setback::Silence => 2,
        };
        let asked = match setback {
            Setback::RateLimit { asked } | Setback::Fault { asked } => asked.unwrap_or_default(),
            Setback::Silence => Duration::ZERO,
        };
        let remedy = match setback {
            Setback::RateLimit { .. } => "try again later; a token in HF_TOKEN raises the limit",
            Setback::Fault { .. } | Setback::Silence => "check the network and any proxy, or try again later",
        };
        if self.count >= most_retries {
            return Err(format!("that was attempt {}, so {remedy}", self.count + 1));
        }
        let wait = asked.max(Duration::from_secs(1 << self.count));
        if self.waited.saturating_add(wait) > LONGEST_WAIT {
            let limit = LONGEST_WAIT.as_secs();
            return Err(format!(
                "it asks for {} s more, and Hotseat waits {limit} s at most, so {remedy}",
                wait.as_secs()
            ));
        }
        self.count += 1;
        self.waited += wait;
        Ok(wait)
    }
}

/// The wait that a response asks for, in `RateLimit` or `Retry-After`; the longer, if in both.
pub(super) fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let limits = headers.get_all("ratelimit").iter().filter_map(|value| value.to_str().ok());
    let until_reset = limits.flat_map(|value| value.split(',')).filter_map(seconds_until_reset).max();
    let seconds = until_reset.max(header(headers, "retry-after").and_then(seconds_until_retry))?;
    // The headers round down to whole seconds.
    Some(Duration::from_secs(seconds.saturating_add(1)))
}

/// Reads `"api";r=0;t=55`: no requests remain, for 55 seconds. A limit with some left is not the one that was reached.
fn seconds_until_reset(limit: &str) -> Option<u64> {
    let parameter = |name: &str| -> Option<u64> {
        let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
    };
    if parameter("r")? == 0 { parameter("t") } else { None }
}

/// Reads a number of seconds, or a date.
fn seconds_until_retry(value: &str) -> Option<u64> {
    if let Ok(seconds) = value.parse() {
        return Some(seconds);
    }
    let date = DateTime::parse_from_rfc2822(value).ok()?;
    Some(date.signed_duration_since(Utc::now()).num_seconds().try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(headers: &[(&str, &str)]) -> Option<u64> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        asked_wait(&headers.collect()).map(|wait| wait.as_secs())
    }

    /// The forms are from huggingface_hub's `utils/_http.py`, and from RFC 9110, section 10.2.3.
    #[test]
    fn either_header_gives_the_wait() {
        assert_eq!(asked(&[("RateLimit", r#""api";r=0;t=55"#)]), Some(56));
        assert_eq!(asked(&[("RateLimit", r#""api"; r=9; t=200, "resolvers"; r=0; t=7"#)]), Some(8));
        assert_eq!(asked(&[("RateLimit", r#""api";r=9;t=200"#), ("Retry-After", "120")]), Some(121));
        assert_eq!(asked(&[("Retry-After", "Fri, 31 Dec 1999 23:59:59 GMT")]), Some(1));
        assert!(asked(&[("Retry-After", "Fri, 31 Dec 9999 23:59:59 GMT")]) > Some(LONGEST_WAIT.as_secs()));
        assert_eq!(asked(&[("Retry-After", "soon")]), None);
    }

    #[test]
    fn waits_are_bounded_in_number_and_in_length() {
        let waits = |asked: Option<u64>| {
            let mut retries = Retries::default();
            let setback = Setback::RateLimit { asked: asked.map(Duration::from_secs) };
            std::iter::from_fn(|| retries.next_wait(setback).ok()).map(|wait| wait.as_secs()).collect::<Vec<_>>()
        };
        assert_eq!(waits(None), [1, 2, 4, 8, 16, 32]);
        assert_eq!(waits(Some(301)), [301, 301]);
        assert!(waits(Some(u64::MAX)).is_empty());
    }
}
