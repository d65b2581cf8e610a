//! Which policies to replay at which sizes, and the sweep that does it.

mod lineup;
mod ram;

use std::sync::Arc;

use hotseat_cache_policies::replay::{Outcome, Replayer, Settings, Size};
use hotseat_cache_policies::timing::Machine;
use hotseat_cache_policies::trace::{Header, Trace};
use hotseat_cache_policies::{CacheSize, Geometry, MIB, OnMiss, Pacing, PolicyChoice, Registry};
use lineup::{Entrant, Entry, Lineup, Partner, Policy, Replay};
use ram::RamAxes;
use rayon::prelude::*;

use crate::study::Tier;
use crate::{Error, Layout, Prediction, Preset, Source, Study, ranges, signals, text};

pub(crate) const MOST_REPLAYS: usize = 100_000;
const DEFAULT_SIZES: &str = "10%,15%,25%,35%,50%,75%";
/// The name that stands for the policy of the run that a trace records.
const RECORDED: &str = "recorded";

/// What to replay. It is checked as far as it can be without a trace, so a mistake shows before one is recorded.
#[derive(Clone)]
pub struct Design {
    /// How each replay is run. Its machine, token size, other miss modes and RAM cache are set by the design.
    pub settings: Settings,
    /// Each expert's uses in an earlier run, as [`Trace::profile`] counts them, for the policies that start from one.
    pub profile: Option<Arc<[u64]>>,
    /// The machine that speeds are predicted for. Without one they are for the default [`Preset`].
    pub machine: Option<Machine>,
    /// Whether to predict the speed in every miss mode, and not only in that of the settings. For a policy that can tell
    /// the modes apart, that takes a replay for each.
    pub predicts_all_modes: bool,
    /// Whether each size gets the allowance that the clock chooses for it, in place of any other.
    pub has_automatic_allowance: bool,
    /// The bytes of experts that a token uses, for predictions. Without it, the trace's own sizes are used.
    pub token_bytes: Option<u64>,
    /// How many replays run at once; 0 is one for each core. With 1 they run on the thread that calls
    /// [`run`](Self::run).
    pub threads: usize,
    registry: Registry,
    policies: Axis<Entry>,
    sizes: Axis<Size>,
    ram: Option<RamAxes>,
}

/// What [`Design::run`] tells its caller on the way.
#[derive(Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A default policy or size does not suit the trace, for this reason, and the study goes on without it.
    LeftOut(&'a hotseat_cache_policies::Error),
    /// At one size some layers always miss, since their pool would have fewer than top-k slots.
    #[non_exhaustive]
    UncachedLayers {
        /// That size.
        size: &'a Size,
        /// How many layers.
        layers: usize,
    },
    /// A machine was given, but the trace lacks its experts' sizes, so nothing is predicted.
    UnusedMachine,
    /// The run read experts from disk, but the design has no RAM cache, and so takes all of them to be in RAM.
    #[non_exhaustive]
    UnusedRam {
        /// The size of the run's RAM cache.
        size: &'a Size,
    },
    /// A policy is replayed without a signal that it would use live, and so may do worse.
    #[non_exhaustive]
    WithoutSignal {
        /// Its name.
        policy: &'static str,
        /// The signal, as `--signals` spells it.
        signal: &'static str,
    },
    /// The replays begin. It comes once, after all of the above.
    #[non_exhaustive]
    Started {
        /// The decode steps in all replays together.
        steps: u64,
    },
    /// A replay has advanced. It comes from that replay's thread.
    #[non_exhaustive]
    Replayed {
        /// The decode steps since that replay last told of any.
        steps: u64,
    },
}

/// The policies of a design, or its sizes.
#[derive(Clone)]
struct Axis<T> {
    items: Vec<T>,
    /// Whether the caller named them. Otherwise they are the defaults.
    are_named: bool,
}

impl<T> Axis<T> {
    /// One item, which must fit.
    fn only(item: T) -> Self {
        Self { items: vec![item], are_named: true }
    }

    /// The items if they were named, and otherwise none.
    fn named(&self) -> &[T] {
        if self.are_named { &self.items } else { &[] }
    }

    /// Fits each item to a trace. One that was named must fit; a default that does not is left out.
    fn fit<U>(
        &self,
        fit_item: impl Fn(&T) -> Result<U, hotseat_cache_policies::Error>,
        tell: &impl Fn(Progress),
    ) -> Result<Vec<U>, Error> {
        let mut fitted = Vec::new();
        for item in &self.items {
            match fit_item(item) {
                Ok(item) => fitted.push(item),
                Err(error) if self.are_named => return Err(error.into()),
                Err(error) => tell(Progress::LeftOut(&error)),
            }
        }
        Ok(fitted)
    }
}

impl Axis<Entry> {
    /// Leaves out the policies that `lack` a signal, all for one reason, unless they were named.
    fn without_those_lacking_signals(
        mut self,
        trace: &Trace,
        lacks: impl Fn(&PolicyChoice) -> bool,
        tell: &impl Fn(Progress),
    ) -> Self {
        let lacking = self.items.iter().filter_map(Entry::fixed).filter(|policy| lacks(policy));
        if !self.are_named
            && let Some(reason) = signals::reason_to_leave_out(lacking, trace)
        {
            tell(Progress::LeftOut(&reason));
            self.items.retain(|entry| !entry.fixed().is_some_and(&lacks));
        }
        self
    }
}

impl Design {
    /// A sweep of every policy at every size.
    ///
    /// `policies` is a comma list of specifications, whose parameters may be swept as [`ranges::expand_policy`] does.
    /// `recorded` in it is the policy of the trace's own run. The default is all of `registry`'s.
    ///
    /// `sizes` is a comma list of [`Size`]s and of [ranges](ranges::expand) of them. The default is six sizes from 10%
    /// to 75%.
    pub fn new(registry: &Registry, policies: Option<&str>, sizes: Option<&str>) -> Result<Self, Error> {
        let policies =
            Axis { items: parse_policies(registry, policies, Registry::resolve)?, are_named: policies.is_some() };
        let sizes = Axis { items: parse_sizes(sizes.unwrap_or(DEFAULT_SIZES))?, are_named: sizes.is_some() };
        if policies.items.len() * sizes.items.len() > MOST_REPLAYS {
            return Err(Error::TooManyReplays);
        }
        Ok(Self {
            settings: Settings::default(),
            profile: None,
            machine: None,
            predicts_all_modes: true,
            has_automatic_allowance: false,
            token_bytes: None,
            threads: 0,
            registry: registry.clone(),
            policies,
            sizes,
            ram: None,
        })
    }

    /// Replays a trace under every policy at every size. `tell` hears of warnings and of progress.
    pub fn run(&self, trace: &Trace, source: Source, tell: impl Fn(Progress) + Sync) -> Result<Study, Error> {
        let header = trace.header();
        let steps = trace.steps();
        if self.settings.warmup >= steps {
            return Err(Error::LongWarmup { steps });
        }
        if !self.machine_or_default().has_gpu && self.settings.on_miss.is_some_and(|mode| mode != OnMiss::Cpu) {
            return Err(Error::NoGpu);
        }
        if !self.has_automatic_allowance && self.allowance_bytes(header).is_some() && !header.has_sizes() {
            return Err(Error::UnknownExpertSizes);
        }
        if self.has_automatic_allowance && !self.can_time(header) {
            return Err(Error::UnknownExpertSizes);
        }
        let replayer = Replayer::new(trace, self.timed_settings());
        let lineup = match &self.ram {
            Some(axes) => self.line_up_two_tiers(axes, trace, &replayer, &tell)?,
            None => self.line_up(trace, &replayer, &tell)?,
        };
        tell_of_missed_signals(&lineup, trace, &tell);
        if self.machine.is_some() && !self.can_time(header) {
            tell(Progress::UnusedMachine);
        }

        tell(Progress::Started { steps: (steps * lineup.replays()) as u64 });
        let contenders = lineup.contenders(header, self.replay_all(&replayer, &lineup, &tell)?);
        Ok(Study {
            source,
            header: header.clone(),
            uses: trace.profile(),
            conditions: self.conditions(header, &lineup),
            has_warmup: self.settings.warmup > 0,
            machine: self.machine_or_default(),
            machine_was_given: self.machine.is_some(),
            speed_without_cache: self.speed_without_cache(header, &replayer)?,
            token_bytes: self.token_bytes_of(header, &contenders[0].outcomes[0]),
            tier: lineup.tier,
            layouts: lineup.layouts,
            contenders,
        })
    }

    /// The policies whose inputs a recording must have: those that were asked for by name, and RAM's default if it may
    /// be replayed.
    pub fn needed_policies(&self) -> Vec<PolicyChoice> {
        let of_ram = self.ram.as_ref().map_or(&[][..], |axes| axes.policies.named());
        let mut policies: Vec<_> =
            self.policies.named().iter().chain(of_ram).filter_map(Entry::fixed).cloned().collect();
        if self.ram.is_some() && of_ram.is_empty() {
            policies.extend(self.registry.resolve_for_ram("default"));
        }
        policies
    }

    /// Each policy of either tier as it was given, and with every parameter spelt out.
    pub(crate) fn specifications(&self) -> Vec<(&str, String)> {
        let resolved = |entry: &Entry| entry.fixed().map_or_else(|| RECORDED.to_owned(), PolicyChoice::to_string);
        let of_ram = self.ram.iter().flat_map(|axes| &axes.policies.items);
        self.policies.items.iter().chain(of_ram).map(|entry| (entry.label.as_str(), resolved(entry))).collect()
    }

    /// Whether the clock can time a trace, for which the size of its experts must be known.
    pub fn can_time(&self, header: &Header) -> bool {
        self.token_bytes.is_some() || header.has_sizes()
    }

    fn machine_or_default(&self) -> Machine {
        let machine = self.machine.unwrap_or(Preset::default().machine);
        if self.ram.is_some() { machine } else { Preset::without_disk(machine) }
    }

    /// The settings, with the clock running in each of the modes that a [`Prediction`] has.
    fn timed_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        let machine = self.machine_or_default();
        settings.machine = Some(machine);
        settings.token_bytes = self.token_bytes;
        settings.other_modes = if self.predicts_all_modes { Prediction::modes(&machine).to_vec() } else { Vec::new() };
        settings
    }

    /// Tokens a second when the CPU computes every expert and RAM holds them all, if the trace can be timed.
    fn speed_without_cache(&self, header: &Header, replayer: &Replayer) -> Result<Option<f64>, Error> {
        if !self.can_time(header) {
            return Ok(None);
        }
        let mut settings = self.timed_settings();
        settings.on_miss = Some(OnMiss::Cpu);
        settings.other_modes.clear();
        // No policy has anything to decide.
        let any_policy = Registry::builtin().resolve("lru")?;
        let no_slots = Geometry::new(&header.shape, CacheSize::Slots(0));
        let outcome = replayer.with_settings(settings).run(&any_policy, no_slots, |_| ())?;
        Ok(outcome.timing.map(|timing| timing.tokens_per_second()))
    }

    /// The replays of a design without a RAM cache.
    fn line_up(&self, trace: &Trace, replayer: &Replayer, tell: &impl Fn(Progress)) -> Result<Lineup, Error> {
        if let Some(size) = Size::recorded_ram(trace.header()) {
            tell(Progress::UnusedRam { size: &size });
        }
        let lacks_any = |policy: &PolicyChoice| signals::lacking(policy, trace).next().is_some();
        let policies = self.policies.clone().without_those_lacking_signals(trace, lacks_any, tell);
        let entries = self.usable_entries(&policies, replayer, tell)?;
        Ok(Lineup {
            tier: Tier::Device,
            entrants: entries.into_iter().map(|entry| Entrant { entry, partner: None }).collect(),
            layouts: self.usable_layouts(&self.sizes, trace.header(), replayer, tell)?,
        })
    }

    /// The policies whose inputs the trace has, each given the profile.
    fn usable_entries(
        &self,
        policies: &Axis<Entry>,
        replayer: &Replayer,
        tell: &impl Fn(Progress),
    ) -> Result<Vec<Entry>, Error> {
        let equip = |entry: &Entry| {
            let mut entry = entry.clone();
            if let Policy::Fixed(policy) = &mut entry.policy {
                replayer.check(policy)?;
                if let Some(profile) = &self.profile {
                    *policy = policy.clone().with_profile(Arc::clone(profile));
                }
            }
            Ok(entry)
        };
        let entries = policies.fit(equip, tell)?;
        if entries.is_empty() {
            return Err(Error::NoUsablePolicy);
        }
        Ok(entries)
    }

    /// The sizes that hold at least one event of the trace, laid out for its model.
    fn usable_layouts(
        &self,
        sizes: &Axis<Size>,
        header: &Header,
        replayer: &Replayer,
        tell: &impl Fn(Progress),
    ) -> Result<Vec<Layout>, Error> {
        let lay_out = |size: &Size| {
            let geometry = size.lay_out(header)?;
            let automatic_allowance =
                if self.has_automatic_allowance { replayer.automatic_allowance(&geometry) } else { None };
            Ok(Layout { size: size.clone(), geometry, automatic_allowance })
        };
        let layouts = sizes.fit(lay_out, tell)?;
        if layouts.is_empty() {
            return Err(Error::NoUsableSize);
        }
        tell_of_uncached_layers(&layouts, tell);
        Ok(layouts)
    }

    /// The outcomes of a lineup's replays, in their order.
    fn replay_all(
        &self,
        replayer: &Replayer,
        lineup: &Lineup,
        tell: &(impl Fn(Progress) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let replay = |job: usize| {
            let Replay { policy, layout, ram } = lineup.replay(job);
            let geometry = layout.geometry.clone();
            let mut settings = self.timed_settings();
            settings.ram = ram;
            if layout.automatic_allowance.is_some() {
                settings.allowance = layout.automatic_allowance;
                settings.pacing = Some(Pacing::OverLayers);
            }
            let replayer = replayer.with_settings(settings);
            let advance = |steps| tell(Progress::Replayed { steps });
            match policy {
                Policy::Fixed(policy) | Policy::Idle(policy) => replayer.run(policy, geometry, advance),
                Policy::Recorded => replayer.run_recorded(&self.registry, geometry, advance),
            }
        };
        let jobs = 0..lineup.replays();
        if self.threads == 1 {
            return Ok(jobs.map(replay).collect::<Result<_, _>>()?);
        }
        let threads = rayon::ThreadPoolBuilder::new().num_threads(self.threads).build();
        let threads = threads.map_err(|error| Error::Threads(error.into()))?;
        // Policies differ widely in cost, so a thread takes one replay at a time. None starts after one has unwound.
        let jobs = jobs.into_par_iter().with_max_len(1).panic_fuse();
        let outcomes: Result<Vec<Outcome>, _> = threads.install(|| jobs.map(replay).collect());
        Ok(outcomes?)
    }

    /// The bytes that a token may upload at the start of a replay, if there is a limit.
    fn allowance_bytes(&self, header: &Header) -> Option<u64> {
        self.settings.allowance.unwrap_or(header.allowance).bytes_per_token()
    }

    /// The bytes of experts that a token uses, if that was given or the trace tells. Any outcome serves, since all count
    /// the same accesses.
    fn token_bytes_of(&self, header: &Header, outcome: &Outcome) -> Option<f64> {
        if let Some(bytes) = self.token_bytes {
            return Some(bytes as f64);
        }
        let accessed_bytes = outcome.total.hit_bytes + outcome.total.miss_bytes;
        header.has_sizes().then_some(accessed_bytes as f64 / outcome.tokens as f64)
    }

    /// How the replays are run, in words.
    fn conditions(&self, header: &Header, lineup: &Lineup) -> String {
        let settings = &self.settings;
        let device_layouts = lineup.device_layouts();
        let is_ram_alone = lineup.tier == Tier::Ram && device_layouts.iter().all(|layout| layout.geometry.slots() == 0);
        let mut conditions = Vec::new();
        if is_ram_alone {
            conditions.push("no device cache".to_owned());
        } else {
            if let Some(Partner { entry, layout }) = lineup.only_partner() {
                let other = if lineup.tier == Tier::Ram { "below a device cache" } else { "above a RAM cache" };
                conditions.push(format!("{other} of {} under {}", layout.size, entry.label));
            }
            conditions.push(match self.allowance_bytes(header) {
                _ if self.has_automatic_allowance => describe_automatic_allowances(header, &device_layouts),
                Some(bytes) => format!("uploads {} MiB a token", bytes as f64 / MIB),
                None => "uploads unlimited".to_owned(),
            });
        }
        if self.machine_or_default().has_gpu {
            conditions.push(format!("on a miss {}", settings.on_miss.unwrap_or(header.on_miss)));
        }
        if let Some(batch) = header.batch {
            conditions.push(format!("requests regrouped in a batch of {batch}"));
        }
        if settings.warmup > 0 {
            conditions.push(format!("{} steps of warm-up", settings.warmup));
        }
        if settings.reset_per_request {
            conditions.push("reset at each request".to_owned());
        }
        if self.profile.is_some() || header.profile.is_some() {
            conditions.push("with a profile".to_owned());
        }
        conditions.join(", ")
    }
}

fn tell_of_uncached_layers(layouts: &[Layout], tell: &impl Fn(Progress)) {
    for layout in layouts {
        let layers = layout.geometry.dropped().iter().map(|pool| pool.layers.len()).sum();
        // A size of 0 asks for just that.
        if layers > 0 && layout.geometry.slots() > 0 {
            tell(Progress::UncachedLayers { size: &layout.size, layers });
        }
    }
}

/// Tells once of each policy that is replayed without a signal that it would use.
fn tell_of_missed_signals(lineup: &Lineup, trace: &Trace, tell: &impl Fn(Progress)) {
    let mut told = Vec::new();
    for Entrant { entry, partner } in &lineup.entrants {
        let entries = std::iter::once(entry).chain(partner.as_ref().map(|partner| &partner.entry));
        for policy in entries.filter_map(Entry::fixed) {
            if !told.contains(&policy.name())
                && let Some(signal) = signals::lacking(policy, trace).next()
            {
                told.push(policy.name());
                tell(Progress::WithoutSignal { policy: policy.name(), signal });
            }
        }
    }
}

/// The allowances that the clock chose, in words: each with its size, or of many sizes their range.
fn describe_automatic_allowances(header: &Header, layouts: &[Layout]) -> String {
    const MOST_LISTED: usize = 3;
    // A trace without sizes counts each expert as one byte.
    let amount = |bytes: u64| if header.has_sizes() { format!("{:.1}", bytes as f64 / MIB) } else { bytes.to_string() };
    let unit = if header.has_sizes() { "MiB" } else { "experts" };
    let chosen =
        layouts.iter().filter_map(|layout| Some((&layout.size, layout.automatic_allowance?.bytes_per_token()?)));

    let least = amount(chosen.clone().map(|(_, bytes)| bytes).min().unwrap_or_default());
    let most = amount(chosen.clone().map(|(_, bytes)| bytes).max().unwrap_or_default());
    let amounts = if least == most {
        format!("{most} {unit} a token")
    } else if layouts.len() > MOST_LISTED {
        format!("{least} to {most} {unit} a token, by size")
    } else {
        let each: Vec<String> = chosen.map(|(size, bytes)| format!("{} at {size}", amount(bytes))).collect();
        format!("{unit} a token: {}", text::list(&each))
    };
    format!("uploads as the clock allows ({amounts})")
}

type Resolve = fn(&Registry, &str) -> Result<PolicyChoice, hotseat_cache_policies::Error>;

fn parse_policies(registry: &Registry, list: Option<&str>, resolve: Resolve) -> Result<Vec<Entry>, Error> {
    let labels = match list {
        Some(list) => ranges::expand_list(list, ',', ranges::expand_policy)?,
        None => registry.kinds().iter().map(|kind| kind.name().to_owned()).collect(),
    };
    let mut entries = Vec::new();
    for label in labels {
        let policy = if label == RECORDED { Policy::Recorded } else { Policy::Fixed(resolve(registry, &label)?) };
        entries.push(Entry { label, policy });
    }
    Ok(entries)
}

fn parse_sizes(list: &str) -> Result<Vec<Size>, Error> {
    let texts = ranges::expand_list(list, ',', ranges::expand)?;
    texts.iter().map(|text| Ok(text.parse()?)).collect()
}

#[cfg(test)]
mod tests {
    use hotseat_cache_policies::Allowance;

    use super::describe_automatic_allowances;

    #[test]
    fn allowances_that_differ_are_listed_by_size_or_as_a_range() {
        let mut study = crate::tests::study("lru", "1-4");
        for (layout, mib) in study.layouts.iter_mut().zip([8, 12, 6, 2]) {
            layout.automatic_allowance = Some(Allowance::BytesPerToken(mib << 20));
        }
        let words = |sizes: usize| describe_automatic_allowances(&study.header, &study.layouts[..sizes]);
        assert_eq!(words(2), "uploads as the clock allows (MiB a token: 8.0 at 1 and 12.0 at 2)");
        assert_eq!(words(4), "uploads as the clock allows (2.0 to 12.0 MiB a token, by size)");
    }
}
