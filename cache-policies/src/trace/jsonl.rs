//! Hotseat's own format.

use std::io::BufRead;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::ram_setup::RamField;
use super::source::Lines;
use super::verdict::check_verdicts;
use super::{Builder, Control, Header, Phase, Trace, VERSION, Verdict, check_size};
use crate::{Allowance, Error, ModelShape, OnMiss, Pacing};

const FORMAT: &str = "hotseat-trace";

#[derive(Serialize, Deserialize)]
pub(super) struct HeaderLine {
    format: String,
    version: u64,
    #[serde(default)]
    model: String,
    layers: usize,
    experts: usize,
    top_k: usize,
    expert_bytes: Option<Vec<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pools: Option<Vec<Option<usize>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allowance_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    paced: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_miss: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Vec<u64>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    may_interleave: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ram: Option<RamField>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "control", rename_all = "lowercase")]
pub(super) enum ControlLine {
    Allowance {
        allowance_bytes: Option<u64>,
    },
    Policy {
        policy: String,
    },
    Reset,
    #[serde(other)]
    Unknown,
}

fn allowance_of(bytes: Option<u64>) -> Allowance {
    bytes.map_or(Allowance::Unlimited, Allowance::BytesPerToken)
}

impl From<&Header> for HeaderLine {
    fn from(header: &Header) -> Self {
        let ModelShape { experts, top_k, ref expert_bytes, ref pools } = header.shape;
        Self {
            format: FORMAT.into(),
            version: VERSION,
            model: header.model.clone(),
            layers: expert_bytes.len(),
            experts,
            top_k,
            expert_bytes: Some(expert_bytes.clone()),
            pools: Some(pools.clone())
                .filter(|pools| *pools != ModelShape::new(experts, top_k, expert_bytes.clone()).pools),
            policy: header.policy.clone(),
            allowance_bytes: header.allowance.bytes_per_token(),
            paced: header.pacing == Pacing::OverLayers,
            on_miss: (header.on_miss != OnMiss::Cpu).then(|| header.on_miss.to_string()),
            profile: header.profile.as_deref().map(<[_]>::to_vec),
            may_interleave: header.may_interleave,
            batch: header.batch,
            ram: header.ram.as_ref().map(RamField::from),
        }
    }
}

impl From<&Control> for ControlLine {
    fn from(control: &Control) -> Self {
        match control {
            Control::Allowance(allowance) => Self::Allowance { allowance_bytes: allowance.bytes_per_token() },
            Control::Policy(policy) => Self::Policy { policy: policy.clone() },
            Control::Reset => Self::Reset,
        }
    }
}

impl ControlLine {
    /// `None` for a kind that is not known.
    pub(super) fn control(self) -> Option<Control> {
        match self {
            Self::Allowance { allowance_bytes } => Some(Control::Allowance(allowance_of(allowance_bytes))),
            Self::Policy { policy } => Some(Control::Policy(policy)),
            Self::Reset => Some(Control::Reset),
            Self::Unknown => None,
        }
    }
}

/// A line's object, with its keys in lower case.
fn object(text: &[u8]) -> serde_json::Result<serde_json::Value> {
    let fields: serde_json::Map<_, _> = serde_json::from_slice(text)?;
    Ok(fields.into_iter().map(|(key, value)| (key.trim().to_lowercase(), value)).collect())
}

pub(super) fn read_header(text: &[u8]) -> Result<Header, String> {
    let not_ours = format!("not the header of a trace, which is one line of JSON with \"format\":\"{FORMAT}\"");
    let json = object(text).or(Err(&*not_ours))?;
    if json["format"] != FORMAT {
        return Err(not_ours);
    }
    if json["version"].as_f64() != Some(VERSION as f64) {
        return Err(format!(
            "the trace has version {}, and this Hotseat reads only {VERSION}; upgrade it if the trace is newer",
            json["version"]
        ));
    }
    let line = HeaderLine::deserialize(json).map_err(|error| format!("the header is damaged: {error}"))?;
    check_size(line.layers, line.experts)?;
    let mut shape =
        ModelShape::new(line.experts, line.top_k, line.expert_bytes.unwrap_or_else(|| vec![1; line.layers]));
    if let Some(pools) = line.pools {
        shape.pools = pools;
    }
    if [shape.expert_bytes.len(), shape.pools.len()] != [line.layers; 2] {
        return Err(format!("`expert_bytes` and `pools` need one entry for each of the {} layers", line.layers));
    }
    shape.pools.iter_mut().zip(&shape.expert_bytes).for_each(|(pool, &bytes)| *pool = pool.filter(|_| bytes > 0));
    let on_miss =
        line.on_miss.map(|text| OnMiss::parse(&text).ok_or(format!("`on_miss` cannot be `{text}`"))).transpose()?;
    let ram = line.ram.map(|ram| ram.into_setup(&shape)).transpose()?;
    Ok(Header {
        model: line.model,
        shape,
        policy: line.policy,
        profile: line.profile.map(Into::into),
        allowance: allowance_of(line.allowance_bytes),
        pacing: if line.paced { Pacing::OverLayers } else { Pacing::Unpaced },
        on_miss: on_miss.unwrap_or_default(),
        may_interleave: line.may_interleave,
        batch: line.batch,
        ram,
    })
}

pub(super) fn read(mut lines: Lines<impl BufRead>) -> Result<Trace, Error> {
    let mut builder = read_header(lines.text()).and_then(Builder::new).map_err(|problem| lines.damaged(problem))?;
    let mut step = StepLine::default();
    while lines.advance()? {
        if lines.is_remark() {
            continue;
        }
        let rows = builder.trace.heads.len();
        let Err(problem) = step.parse(lines.text()).and_then(|()| step.add_to(&mut builder, lines.text())) else {
            continue;
        };
        let (error, warning) = (lines.damaged(problem), lines.cut_off());
        if !serde_json::from_slice::<IgnoredAny>(lines.text()).is_err_and(|error| error.is_eof()) || lines.advance()? {
            return Err(error);
        }
        builder.truncate(rows);
        builder.trace.warnings.push(warning);
    }
    builder.trace.warn_of_absent_signals();
    Ok(builder.trace)
}

/// `[token][layer][k]`, flattened.
#[derive(Default)]
struct Nested<T> {
    values: Vec<T>,
    /// Where each innermost list starts, and then where the last ends.
    edges: Vec<usize>,
    /// Each token's number of layers.
    layers: Vec<usize>,
}

impl<T> Nested<T> {
    fn clear(&mut self) {
        self.values.clear();
        self.layers.clear();
        self.edges.clear();
        self.edges.push(0);
    }

    fn list(&self, index: usize) -> &[T] {
        self.edges.get(index..index + 2).map_or(&[], |edges| &self.values[edges[0]..edges[1]])
    }

    /// One token's lists. Every token before it must have as many.
    fn lists_of(&self, token: usize) -> impl Iterator<Item = &[T]> + Clone {
        let layers = self.layers[token];
        (token * layers..(token + 1) * layers).map(|index| self.list(index))
    }

    fn parse<'a>(&mut self, cursor: &mut Cursor<'a>, number: impl Fn(&mut Cursor<'a>) -> Option<T>) -> Option<()> {
        self.clear();
        if cursor.rest.trim_ascii_start().starts_with(b"null") {
            return cursor.value();
        }
        cursor.list(|cursor| {
            let before = self.edges.len();
            cursor.list(|cursor| {
                // A cursor of its own stays in registers.
                let mut own = Cursor { rest: cursor.rest };
                own.list(|own| number(own).map(|value| self.values.push(value)))?;
                *cursor = own;
                self.edges.push(self.values.len());
                Some(())
            })?;
            self.layers.push(self.edges.len() - before);
            Some(())
        })
    }
}

#[derive(Default)]
struct StepLine {
    /// A line without one keeps that of the line before.
    request: u32,
    /// Each token's request. It marks a joint step.
    requests: Option<Vec<u32>>,
    phase: Option<Phase>,
    is_control: bool,
    is_header: bool,
    tokens: Vec<u32>,
    /// In place of `tokens`, in a joint step where only some ids are known.
    partial_tokens: Option<Vec<Option<u32>>>,
    /// The name of each token's verdict, in a joint step that had drafts.
    verdicts: Option<Vec<String>>,
    experts: Nested<u32>,
    weights: Nested<u16>,
    scores: Nested<u16>,
    look_ahead: Nested<u32>,
}

impl StepLine {
    fn parse(&mut self, text: &[u8]) -> Result<(), String> {
        self.phase = None;
        self.is_control = false;
        self.is_header = false;
        self.requests = None;
        self.partial_tokens = None;
        self.verdicts = None;
        self.tokens.clear();
        self.experts.clear();
        self.weights.clear();
        self.scores.clear();
        self.look_ahead.clear();
        let (mut cursor, mut field) = (Cursor { rest: text }, &b""[..]);
        let parsed = cursor.sequence(*b"{}", |cursor| {
            const KNOWN: [&[u8]; 12] = [
                b"request",
                b"phase",
                b"tokens",
                b"experts",
                b"weights",
                b"control",
                b"format",
                b"requests",
                b"partial_tokens",
                b"verdicts",
                b"scores",
                b"look_ahead",
            ];
            let spelt = cursor.string().filter(|_| cursor.eat(b':'))?.trim_ascii();
            field = KNOWN.into_iter().find(|known| known.eq_ignore_ascii_case(spelt)).unwrap_or(spelt);
            match field {
                b"experts" if !self.is_header => self.experts.parse(cursor, Cursor::integer),
                b"weights" => self.weights.parse(cursor, Cursor::weight),
                b"scores" => self.scores.parse(cursor, Cursor::score),
                b"look_ahead" => self.look_ahead.parse(cursor, Cursor::integer),
                b"tokens" if cursor.rest.starts_with(b"[") => {
                    cursor.list(|cursor| cursor.integer().map(|id| self.tokens.push(id)))
                }
                b"tokens" => cursor.value::<Option<_>>().map(|tokens| self.tokens = tokens.unwrap_or_default()),
                b"request" => cursor.integer().map(|request| self.request = request),
                b"requests" => cursor.value().map(|requests| self.requests = requests),
                b"partial_tokens" => cursor.value().map(|ids| self.partial_tokens = ids),
                b"verdicts" => cursor.value().map(|names| self.verdicts = names),
                b"phase" => {
                    let phases = [(&b"prefill"[..], Phase::Prefill), (b"decode", Phase::Decode)];
                    let name = cursor.string()?;
                    phases
                        .iter()
                        .find(|phase| name.eq_ignore_ascii_case(phase.0))
                        .map(|phase| self.phase = Some(phase.1))
                }
                _ => {
                    self.is_control |= field == b"control";
                    self.is_header |= field == b"format";
                    cursor.value().map(|IgnoredAny| ())
                }
            }
        });
        if parsed.is_some() && cursor.rest.is_empty() {
            return Ok(());
        }
        Err(match serde_json::from_slice(text) {
            Ok(IgnoredAny) if field.is_empty() => "not a JSON object".into(),
            Ok(IgnoredAny) => format!("`{}` has a value that it cannot have", String::from_utf8_lossy(field)),
            Err(error) => format!("not valid JSON at column {}", error.column()),
        })
    }

    fn add_to(&self, builder: &mut Builder, text: &[u8]) -> Result<(), String> {
        if self.is_control {
            return add_control(&mut builder.trace, text);
        }
        let (layers, tokens) = (builder.trace.header.shape.layers(), self.experts.layers.len());
        let phase = match self.phase {
            _ if self.is_header => return Err("a second header; give each trace as a file of its own".into()),
            Some(phase) if tokens > 0 => phase,
            _ => return Err("a step needs `phase` and `experts`".into()),
        };
        if let Some(found) = self.experts.layers.iter().find(|&&found| found != layers) {
            return Err(format!("a token has {found} layers, and the header says {layers}"));
        }
        if !self.weights.layers.is_empty() && self.weights.edges != self.experts.edges {
            return Err("`weights` and `experts` differ in shape".into());
        }
        if !self.tokens.is_empty() && self.tokens.len() != tokens {
            return Err(format!("{} ids in `tokens`, but {tokens} tokens in `experts`", self.tokens.len()));
        }
        for (name, found) in [("scores", &self.scores.layers), ("look_ahead", &self.look_ahead.layers)] {
            if !found.is_empty() && *found != self.experts.layers {
                return Err(format!("`{name}` and `experts` differ in their numbers of tokens or layers"));
            }
        }
        builder.check_room(tokens)?;
        if let Some(requests) = &self.requests {
            return self.add_joint_step(builder, phase, requests);
        }
        if self.partial_tokens.is_some() {
            return Err("`partial_tokens` is for a joint step, and the line has no `requests`".into());
        }
        if self.verdicts.is_some() {
            return Err("`verdicts` is for a joint step, and the line has no `requests`".into());
        }
        if phase == Phase::Decode && tokens > 1 {
            return self.add_merged_row(builder);
        }
        for token in 0..tokens {
            builder.begin_row(self.request, phase, self.tokens.get(token).copied());
            self.add_layers(builder, token)?;
        }
        Ok(())
    }

    /// Adds a row for each token, and marks them as one step.
    fn add_joint_step(&self, builder: &mut Builder, phase: Phase, requests: &[u32]) -> Result<(), String> {
        let tokens = self.experts.layers.len();
        if phase != Phase::Decode {
            return Err("only a decode step has `requests`; give each request's prefill a line of its own".into());
        }
        if requests.len() != tokens {
            return Err(format!("{} numbers in `requests`, but {tokens} tokens in `experts`", requests.len()));
        }
        if let Some(ids) = &self.partial_tokens {
            if !self.tokens.is_empty() {
                return Err("a step has both `tokens` and `partial_tokens`; give one of them".into());
            }
            if ids.len() != tokens {
                return Err(format!("{} entries in `partial_tokens`, but {tokens} tokens in `experts`", ids.len()));
            }
        }
        let first_row = builder.trace.heads.len();
        for (token, &request) in requests.iter().enumerate() {
            let id = match &self.partial_tokens {
                Some(ids) => ids[token],
                None => self.tokens.get(token).copied(),
            };
            builder.begin_row(request, Phase::Decode, id);
            self.add_layers(builder, token)?;
        }
        builder.join_rows(first_row);
        if let Some(names) = &self.verdicts {
            let verdicts: Vec<Verdict> = names.iter().map(|name| Verdict::named(name)).collect::<Result<_, _>>()?;
            check_verdicts(&verdicts, requests)?;
            builder.set_verdicts(first_row, &verdicts);
        }
        Ok(())
    }

    /// Fills the row that was begun with one token's experts.
    fn add_layers(&self, builder: &mut Builder, token: usize) -> Result<(), String> {
        let layers = builder.trace.header.shape.layers();
        for list in token * layers..(token + 1) * layers {
            builder.push_layer(self.experts.list(list), self.weights.list(list), false)?;
        }
        if !self.scores.layers.is_empty() {
            builder.push_scores(self.scores.lists_of(token))?;
        }
        if !self.look_ahead.layers.is_empty() {
            builder.push_look_ahead(self.look_ahead.lists_of(token))?;
        }
        Ok(())
    }

    /// Adds a decode step of several tokens but without `requests`. It is one row without an id, in which an expert
    /// has the place and the weight of its first mention.
    fn add_merged_row(&self, builder: &mut Builder) -> Result<(), String> {
        let layers = builder.trace.header.shape.layers();
        let tokens = self.experts.layers.len();
        if !(self.scores.layers.is_empty() && self.look_ahead.layers.is_empty()) {
            return Err("a decode step of several tokens needs `requests` to have `scores` or `look_ahead`".into());
        }
        builder.begin_row(self.request, Phase::Decode, None);
        for layer in 0..layers {
            let mut experts = Vec::new();
            let mut weights = Vec::new();
            for token in 0..tokens {
                experts.extend_from_slice(self.experts.list(token * layers + layer));
                weights.extend_from_slice(self.weights.list(token * layers + layer));
            }
            builder.push_layer(&experts, &weights, true)?;
        }
        Ok(())
    }
}

fn add_control(trace: &mut Trace, text: &[u8]) -> Result<(), String> {
    const UNKNOWN: &str = "a `control` line of an unknown kind is left out, so a replay may differ from the run";
    let line: ControlLine =
        object(text).and_then(serde_json::from_value).map_err(|error| format!("a damaged `control` line: {error}"))?;
    match line.control() {
        Some(control) => trace.controls.push((trace.heads.len(), control)),
        None => trace.warnings = vec![UNKNOWN.into()],
    }
    Ok(())
}
