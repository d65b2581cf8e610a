//! Replaying one trace under every policy and size that was asked for.

use anyhow::{Context, Result, ensure};
use hotseat_cache_policies::replay::{Outcome, Replayer, Settings, Size};
use hotseat_cache_policies::timing::{Machine, Traffic};
use hotseat_cache_policies::trace::Header;
use hotseat_cache_policies::{Allowance, Geometry, Input, MIB, PolicyChoice};
use hotseat_runner::Uploads;
use rayon::prelude::*;

use super::{Args, ranges};
use crate::App;
use crate::args::WrongUsage;
use crate::console::{self, note};
use crate::traces::TraceFile;

const DEFAULT_SIZES: &str = "10%,15%,25%,35%,50%,75%";
const MOST_REPLAYS: usize = 100_000;
const RECORDED: &str = "recorded";

/// What to replay, checked before any trace is recorded or read.
pub(super) struct Design<'a> {
    app: &'a App,
    args: &'a Args,
    /// As typed, and resolved; `recorded` is resolved by the trace.
    policies: Vec<(String, Option<PolicyChoice>)>,
    sizes: Vec<Size>,
    settings: Settings,
}

/// One policy at every size.
pub(super) struct Contender {
    pub(super) label: String,
    pub(super) resolved: String,
    /// Whether it sees the future.
    pub(super) is_bound: bool,
    pub(super) outcomes: Vec<Outcome>,
}

pub(super) struct Study {
    pub(super) name: String,
    pub(super) sha256: String,
    pub(super) header: Header,
    /// Each expert's uses, if there are to be plots.
    pub(super) profile: std::sync::Arc<[u64]>,
    pub(super) sizes: Vec<(Size, Geometry)>,
    pub(super) contenders: Vec<Contender>,
    /// How the replay was run, in words.
    pub(super) conditions: String,
    pub(super) machine: Machine,
    /// One token's experts for the timing model, if that is known.
    pub(super) token_bytes: Option<f64>,
}

fn expand_list(list: &str, expand: fn(&str) -> Result<Vec<String>, String>) -> Result<Vec<String>, WrongUsage> {
    ranges::expand_list(list, ',', expand).map_err(WrongUsage)
}

impl<'a> Design<'a> {
    pub(super) fn new(app: &'a App, args: &'a Args) -> Result<Self> {
        let labels: Vec<String> = if args.policies.is_empty() {
            app.policies.kinds().iter().map(|kind| kind.name().to_owned()).collect()
        } else {
            expand_list(&args.policies.join(","), ranges::expand_policy)?
        };
        let mut named = args
            .engine
            .policies(app, labels.iter().map(String::as_str).filter(|&label| label != RECORDED))?
            .into_iter();
        let policies: Vec<_> = labels
            .into_iter()
            .map(|label| (label.clone(), (label != RECORDED).then(|| named.next()).flatten()))
            .collect();
        let sizes = if args.sizes.is_empty() { DEFAULT_SIZES.into() } else { args.sizes.join(",") };
        let sizes = expand_list(&sizes, ranges::expand)?;
        if policies.len() * sizes.len() > MOST_REPLAYS {
            return Err(WrongUsage(format!("the policies and sizes make more than {MOST_REPLAYS} replays")).into());
        }
        let sizes = sizes.iter().map(|size| size.parse()).collect::<Result<_, _>>().map_err(WrongUsage::from)?;
        let mut settings = Settings::default();
        (settings.warmup, settings.reset_per_request, settings.on_miss) =
            (args.warmup, args.reset_per_request, args.engine.on_miss);
        settings.allowance = match args.engine.upload_mib {
            Some(Uploads::Bytes(bytes)) => Some(Allowance::BytesPerToken(bytes)),
            Some(Uploads::Unlimited) => Some(Allowance::Unlimited),
            _ => None,
        };
        Ok(Self { app, args, policies, sizes, settings })
    }

    pub(super) fn run(&self, file: TraceFile) -> Result<Study> {
        let name = file.name.clone();
        self.replay(file).context(name)
    }

    fn replay(&self, TraceFile { name, trace, sha256 }: TraceFile) -> Result<Study> {
        let (header, steps) = (trace.header().clone(), trace.steps());
        ensure!(self.settings.warmup < steps, "--warmup leaves none of its {steps} decode steps");
        let allowance = self.settings.allowance.unwrap_or(header.allowance).bytes_per_token();
        ensure!(
            header.has_sizes() || allowance.is_none(),
            "--upload-mib needs the experts' sizes, which the trace lacks"
        );
        let replayer = Replayer::new(&trace, self.settings.clone());
        let usable = self
            .policies
            .iter()
            .map(|policy| policy.1.iter().try_for_each(|choice| replayer.check(choice)).map(|()| policy));
        let policies = usable_of(usable, !self.args.policies.is_empty())?;
        let sizes = usable_of(
            self.sizes.iter().map(|size| Ok((size.clone(), size.lay_out(&header)?))),
            !self.args.sizes.is_empty(),
        )?;
        for (size, geometry) in sizes.iter().filter(|(_, geometry)| !geometry.dropped().is_empty()) {
            let layers: usize = geometry.dropped().iter().map(|pool| pool.layers.len()).sum();
            note!(
                "warning: at {size}, {layers} layers always miss, since their pool would have fewer than top-k slots"
            );
        }

        let bar = console::bar("replaying", (steps * policies.len() * sizes.len()) as u64, "{percent}%");
        let replay = |job: usize| {
            let (geometry, progress) = (sizes[job % sizes.len()].1.clone(), |steps| bar.inc(steps));
            match &policies[job / sizes.len()].1 {
                Some(policy) => replayer.run(policy, geometry, progress),
                None => replayer.run_recorded(&self.app.policies, geometry, progress),
            }
        };
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(self.args.engine.threads.unwrap_or(0).max(0) as usize)
            .build()?;
        let jobs = (0..policies.len() * sizes.len()).into_par_iter().with_max_len(1);
        let outcomes: Vec<Outcome> = threads.install(|| jobs.map(replay).collect::<Result<_, _>>())?;

        let contender = |((label, policy), outcomes): (&(String, Option<PolicyChoice>), &[Outcome])| Contender {
            label: label.clone(),
            resolved: policy.as_ref().map(PolicyChoice::to_string).or(header.policy.clone()).unwrap_or_default(),
            is_bound: policy.as_ref().is_some_and(|policy| policy.kind().needs(Input::Future)),
            outcomes: outcomes.to_vec(),
        };
        let total = outcomes[0].total;
        let measured =
            header.has_sizes().then(|| (total.hit_bytes + total.miss_bytes) as f64 / outcomes[0].steps as f64);
        Ok(Study {
            contenders: policies.into_iter().zip(outcomes.chunks(sizes.len())).map(contender).collect(),
            conditions: self.conditions(allowance, &header),
            machine: self.args.machine.machine(),
            token_bytes: self.args.machine.token_mib.map(|bytes| bytes as f64).or(measured),
            profile: if self.args.report.is_some() || self.args.plots.is_some() {
                trace.profile()
            } else {
                Default::default()
            },
            name,
            sha256,
            header,
            sizes,
        })
    }

    fn conditions(&self, allowance: Option<u64>, header: &Header) -> String {
        let Settings { warmup, reset_per_request, on_miss, .. } = self.settings;
        let conditions = [
            Some(
                allowance
                    .map_or("uploads unlimited".into(), |bytes| format!("uploads {} MiB a token", bytes as f64 / MIB)),
            ),
            Some(format!("on a miss {}", on_miss.unwrap_or(header.on_miss))),
            (warmup > 0).then(|| format!("{warmup} steps of warm-up")),
            reset_per_request.then(|| "reset at each request".into()),
            (self.args.engine.profile.is_some() || header.profile.is_some()).then(|| "with a profile".into()),
        ];
        conditions.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// What a user has named must all be usable. Of the defaults, whatever is not is left out with a note.
fn usable_of<T>(
    candidates: impl Iterator<Item = Result<T, hotseat_cache_policies::Error>>,
    named: bool,
) -> Result<Vec<T>> {
    let mut usable = Vec::new();
    for candidate in candidates {
        match candidate {
            Ok(candidate) => usable.push(candidate),
            Err(error) if named => return Err(error.into()),
            Err(error) => note!("left out: {error}"),
        }
    }
    ensure!(!usable.is_empty(), "none of the default sizes holds one event; name some with --sizes");
    Ok(usable)
}

impl Study {
    /// The contenders by their mean miss rate over the sizes, the bounds last.
    pub(super) fn ranked(&self) -> Vec<&Contender> {
        let mut ranked: Vec<_> = self.contenders.iter().collect();
        ranked.sort_by_key(|contender| {
            (contender.is_bound, contender.outcomes.iter().map(|outcome| outcome.total.misses).sum::<u64>())
        });
        ranked
    }

    pub(super) fn traffic(&self, outcome: &Outcome) -> Option<Traffic> {
        self.token_bytes.map(|bytes| Traffic::of(&outcome.total, bytes))
    }

    /// The trace and the replay in a sentence or two.
    pub(super) fn description(&self) -> String {
        let (shape, first) = (&self.header.shape, &self.contenders[0].outcomes[0]);
        let model = if self.header.model.is_empty() {
            String::new()
        } else {
            format!("{}: ", self.header.model.replace(char::is_control, " "))
        };
        format!(
            "{model}{} layers, top {} of {} experts. {} decode steps in {} request(s); {}.",
            shape.cached_layers().count(),
            shape.top_k,
            shape.experts,
            first.steps,
            first.by_request.len(),
            self.conditions,
        )
    }
}
