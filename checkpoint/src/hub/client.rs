//! Requests to the hub: redirects, the token, and trying again.
//!
//! hf-hub's client cannot be used for these. It hides the redirect that carries a large file's metadata, sends the
//! token wherever a listing's `Link` header points, ignores how long a rate limit lasts, and never times out.

use std::error::Error;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};
use tokio::runtime::Runtime;

use super::environment::Environment;
use super::refusal;
use super::retry::{Retries, Setback, asked_wait};
use crate::Progress;

const MOST_REDIRECTS: usize = 20;
/// In bytes; many times a page of a listing.
const LARGEST_ANSWER: u64 = 16 << 20;
/// Short, so that a cached model soon starts on a network that drops everything.
const LONGEST_CONNECT: Duration = Duration::from_secs(10);
/// Nothing watches a connection between requests, so one that has been idle for long may have been closed unnoticed.
const LONGEST_IDLE: Duration = Duration::from_secs(2);

pub(super) struct Client {
    http: reqwest::Client,
    runtime: Runtime,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    progress: Progress,
    /// Whether a failure that may pass is waited out, as it is at first.
    pub(super) retries: bool,
    /// Until the hub has answered once, a failure to connect means that there is no network, and is not retried.
    has_answered: AtomicBool,
    /// When the wait that was last announced ends. Requests in parallel share one notice.
    announced_until: Mutex<Instant>,
}

/// A request, which can be made again.
struct Call<'a> {
    method: Method,
    url: &'a Url,
    range: Option<Range<u64>>,
    /// Whether a redirect with these headers is the answer, and is not to be followed.
    is_answer: fn(&HeaderMap) -> bool,
}

/// Why one attempt at a request brought no answer.
struct Failure {
    problem: String,
    /// Absent if another attempt cannot help.
    setback: Option<Setback>,
}

impl Failure {
    fn lasting(problem: String) -> Self {
        Self { problem, setback: None }
    }
}

/// A header's value, if it is there and is text.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Client {
    pub(super) fn new(token: Option<&str>, environment: &Environment, progress: &Progress) -> Result<Self, String> {
        let patience = environment.patience()?;
        let http = reqwest::Client::builder()
            .user_agent(concat!("hotseat/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(patience.min(LONGEST_CONNECT))
            .read_timeout(patience)
            .pool_idle_timeout(LONGEST_IDLE)
            .build();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let token = token.filter(|token| !token.is_empty()).map(str::to_owned).or_else(|| environment.token());
        Ok(Self {
            http: http.map_err(|error| format!("no web client can be started: {}", root_cause(&error)))?,
            runtime: runtime.map_err(|error| format!("no web client can be started: {error}"))?,
            endpoint: environment.endpoint()?,
            authorization: token.as_deref().map(str::trim).filter(|token| !token.is_empty()).map(bearer).transpose()?,
            progress: progress.clone(),
            retries: true,
            has_answered: AtomicBool::new(false),
            announced_until: Mutex::new(Instant::now()),
        })
    }

    /// The address of a path on the hub, whose parts are escaped here.
    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    /// Whether the scheme, the host and the port are all the hub's.
    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// The headers of the first redirect that `is_answer`, or else of the last response.
    pub(super) fn head(&self, url: &Url, is_answer: fn(&HeaderMap) -> bool) -> Result<HeaderMap, String> {
        let response = self.send(&Call { method: Method::HEAD, url, range: None, is_answer })?;
        Ok(response.headers().clone())
    }

    /// Starts to read. A server may ignore `range`; [`Body::start`] tells.
    pub(super) fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Body<'_>, String> {
        let response = self.send(&Call { method: Method::GET, url, range, is_answer: |_| false })?;
        Ok(Body { client: self, response })
    }

    /// Reads into memory, and starts again if the body breaks off. Without a `range`, it reads `LARGEST_ANSWER` at most.
    pub(super) fn read(&self, url: &Url, range: Option<Range<u64>>) -> Result<Answer, String> {
        let wanted = range.clone().unwrap_or(0..LARGEST_ANSWER);
        let mut retries = Retries::default();
        loop {
            let mut body = self.get(url, range.clone())?;
            let start = body.start(wanted.start)?;
            match body.read_up_to((wanted.end - start) as usize) {
                Ok(mut bytes) => {
                    bytes.drain(..bytes.len().min((wanted.start - start) as usize));
                    return Ok(Answer {
                        url: body.response.url().clone(),
                        headers: body.response.headers().clone(),
                        bytes,
                    });
                }
                Err(problem) => self.wait_to_retry(&mut retries, &problem, Setback::Fault { asked: None })?,
            }
        }
    }

    /// Each attempt starts at the hub, since the signed address that it redirects to expires.
    fn send(&self, call: &Call) -> Result<Response, String> {
        let mut retries = Retries::default();
        loop {
            let failure = match self.runtime.block_on(self.attempt(call)) {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            let Some(setback) = failure.setback else { return Err(failure.problem) };
            self.wait_to_retry(&mut retries, &failure.problem, setback)?;
        }
    }

    fn wait_to_retry(&self, retries: &mut Retries, problem: &str, setback: Setback) -> Result<(), String> {
        if !self.retries {
            return Err(problem.into());
        }
        let wait = retries.next_wait(setback).map_err(|remedy| format!("{problem}; {remedy}"))?;
        self.wait(problem, wait);
        Ok(())
    }

    pub(super) fn wait(&self, problem: &str, wait: Duration) {
        let now = Instant::now();
        let mut announced_until = self.announced_until.lock().unwrap_or_else(PoisonError::into_inner);
        if now >= *announced_until {
            *announced_until = now + wait;
            self.progress.notice(&format!("{problem}; waiting {} s to try again", wait.as_secs()));
        }
        drop(announced_until);
        std::thread::sleep(wait);
    }

    async fn attempt(&self, call: &Call<'_>) -> Result<Response, Failure> {
        let mut url = call.url.clone();
        for _ in 0..=MOST_REDIRECTS {
            // Sizes and ranges count the file's own bytes, so it must not be compressed on the way.
            let mut request = self.http.request(call.method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = &call.range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(authorization) = &self.authorization
                && self.is_hub(&url)
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = request.send().await.map_err(|error| self.unanswered(&url, &error))?;
            self.has_answered.store(true, Ordering::Relaxed);

            let is_redirect = response.status().is_redirection();
            if response.status().is_success() || (is_redirect && (call.is_answer)(response.headers())) {
                return Ok(response);
            }
            match header(response.headers(), "location").and_then(|location| url.join(location).ok()) {
                Some(next) if is_redirect => url = next,
                _ => return Err(self.refused(&response)),
            }
        }
        Err(Failure::lasting(format!("the hub redirects over {MOST_REDIRECTS} times; check HF_ENDPOINT and any proxy")))
    }

    /// What to call a server in a message. Its full address may hold a signature or a password.
    fn server(&self, url: &Url) -> String {
        let origin = url.origin().ascii_serialization();
        if self.is_hub(url) { format!("the hub at {origin}") } else { format!("the hub's file server at {origin}") }
    }

    fn unanswered(&self, url: &Url, error: &reqwest::Error) -> Failure {
        const REMEDY: &str = "check the network, any proxy and HF_ENDPOINT";
        let server = self.server(url);
        if error.is_timeout() {
            let problem = format!("{server} does not answer");
            return if self.has_answered.load(Ordering::Relaxed) {
                Failure { problem, setback: Some(Setback::Silence) }
            } else {
                Failure::lasting(format!("{problem}; {REMEDY}"))
            };
        }
        let problem = format!("{server} cannot be reached: {}", root_cause(error));
        if error.is_builder() || (error.is_connect() && !self.has_answered.load(Ordering::Relaxed)) {
            return Failure::lasting(format!("{problem}; {REMEDY}"));
        }
        Failure { problem, setback: Some(Setback::Fault { asked: None }) }
    }

    fn refused(&self, response: &Response) -> Failure {
        let status = response.status();
        let asked = asked_wait(response.headers());
        let server = self.server(response.url());
        if status == StatusCode::TOO_MANY_REQUESTS {
            let problem = format!("{server} has a rate limit, which was reached (429)");
            return Failure { problem, setback: Some(Setback::RateLimit { asked }) };
        }
        let problem = format!("{server} answers {status}");
        // A mirror may pass on to another hub, which gives its own codes.
        let is_from_a_hub = self.is_hub(response.url()) || response.headers().contains_key("x-error-code");
        let may_have_expired = !is_from_a_hub && [StatusCode::FORBIDDEN, StatusCode::GONE].contains(&status);
        if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT || may_have_expired {
            return Failure { problem, setback: Some(Setback::Fault { asked }) };
        }
        let sent_token = self.authorization.is_some() && self.is_hub(response.url());
        let explained = if is_from_a_hub { refusal::explain(status, response.headers(), sent_token) } else { None };
        Failure::lasting(explained.unwrap_or_else(|| format!("{problem}; check HF_ENDPOINT and any proxy")))
    }
}

fn bearer(token: &str) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| "the token has a line break or a control character in it; check HF_TOKEN")?;
    value.set_sensitive(true);
    Ok(value)
}

/// The innermost error, which is the one that says what happened.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A response that has arrived whole.
pub(super) struct Answer {
    /// Where it came from, after any redirects.
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) bytes: Vec<u8>,
}

/// A response whose body is still arriving.
pub(super) struct Body<'a> {
    client: &'a Client,
    response: Response,
}

impl Body<'_> {
    /// The place in the file of its first byte, which is never past the one that was `asked` for.
    pub(super) fn start(&self, asked: u64) -> Result<u64, String> {
        if self.response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(0);
        }
        let range =
            header(self.response.headers(), CONTENT_RANGE.as_str()).and_then(|range| range.strip_prefix("bytes "));
        let start = range.and_then(|range| range.split_once('-')?.0.parse().ok());
        start.filter(|&start| start <= asked).ok_or_else(|| {
            format!("{} sends another part of the file than was asked for; check any proxy", self.server())
        })
    }

    /// The next bytes, or nothing at the end.
    pub(super) fn chunk(&mut self) -> Result<Option<impl AsRef<[u8]> + use<>>, String> {
        let chunk = self.client.runtime.block_on(self.response.chunk());
        chunk.map_err(|error| {
            if error.is_timeout() {
                format!("{} has stopped answering", self.server())
            } else {
                format!("the connection to {} broke: {}", self.server(), root_cause(&error))
            }
        })
    }

    /// The first `most` bytes, or all if there are fewer.
    fn read_up_to(&mut self, most: usize) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        while bytes.len() < most
            && let Some(chunk) = self.chunk()?
        {
            bytes.extend_from_slice(chunk.as_ref());
        }
        bytes.truncate(most);
        Ok(bytes)
    }

    fn server(&self) -> String {
        self.client.server(self.response.url())
    }
}
