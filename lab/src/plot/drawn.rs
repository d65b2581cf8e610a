//! Which policies the charts draw.

use std::str::FromStr;

use hotseat_cache_policies::Registry;

use crate::study::Tier;
use crate::view::stem;
use crate::{Design, Error, Ranking, Standing, Verdict, Winner, ranges};

/// A study with no more policies than this has them all drawn. More lines would hide each other.
const MOST_WITHOUT_CHOOSING: usize = 6;
/// How many are drawn of a larger study, besides Belady.
const FEW: usize = 4;
/// The most that can be asked for.
pub(crate) const MOST_DRAWN: usize = 40;
/// The policies that published caches of experts use, and that a new one is measured against.
const CLASSIC: [&str; 3] = ["lru", "slru", "class-lru"];

/// Which policies the charts draw. Tables have them all.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Drawn {
    /// All of up to six policies. Of more: the best, the default, `lru`, the best of `lru`, `slru` and `class-lru`,
    /// clear winners of a size and the next best until there are four, and Belady.
    #[default]
    Few,
    /// Every policy, of at most forty.
    All,
    /// Those with these specifications. A bare name that is no policy of the study stands for all of its sweep.
    Named(Vec<String>),
}

impl FromStr for Drawn {
    type Err = Error;

    /// Reads `all`, or a comma list of policies as [`Design::new`] takes it.
    fn from_str(list: &str) -> Result<Self, Error> {
        if list.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        Ok(Self::Named(ranges::expand_list(list, ',', ranges::expand_policy)?))
    }
}

/// A policy that may be drawn.
struct Candidate<'a> {
    labels: Vec<&'a str>,
    resolved: &'a str,
}

impl<'a> Candidate<'a> {
    fn of(standing: &'a Standing) -> Self {
        Self { labels: standing.labels().collect(), resolved: &standing.resolved }
    }
}

/// The indices of the candidates that a name stands for.
fn matches(name: &str, candidates: &[Candidate]) -> Vec<usize> {
    let resolved = Registry::builtin().resolve(name).map(|policy| policy.to_string()).ok();
    let those = |test: &dyn Fn(&Candidate) -> bool| -> Vec<usize> {
        (0..candidates.len()).filter(|&index| test(&candidates[index])).collect()
    };
    let has_name = |specification: &str| specification.trim().eq_ignore_ascii_case(name);
    let exact = those(&|candidate| {
        candidate.labels.iter().any(|label| has_name(label)) || Some(candidate.resolved) == resolved.as_deref()
    });
    if !exact.is_empty() {
        return exact;
    }
    those(&|candidate| candidate.labels.iter().chain([&candidate.resolved]).any(|own| has_name(stem(own))))
}

impl Drawn {
    /// Refuses a choice that a design cannot meet, so that the mistake shows before any replay.
    pub fn check(&self, design: &Design) -> Result<(), Error> {
        let policies = design.specifications();
        let candidates = policies.iter().map(|(label, resolved)| Candidate { labels: vec![label], resolved });
        self.check_among(&candidates.collect::<Vec<_>>())
    }

    /// Refuses a choice that names a policy which none of the rankings has.
    pub(crate) fn check_rankings<'a>(&self, rankings: impl Iterator<Item = &'a Ranking>) -> Result<(), Error> {
        let candidates: Vec<Candidate> = rankings.flat_map(|ranking| &ranking.standings).map(Candidate::of).collect();
        self.check_among(&candidates)
    }

    fn check_among(&self, candidates: &[Candidate]) -> Result<(), Error> {
        let mut chosen = Vec::new();
        match self {
            Self::Few => {}
            Self::All => chosen.extend(0..candidates.len()),
            Self::Named(names) if names.len() > MOST_DRAWN => return Err(Error::TooManyDrawn),
            Self::Named(names) => {
                for name in names {
                    let found = matches(name, candidates);
                    if found.is_empty() {
                        return Err(Error::NotReplayed { policy: name.clone() });
                    }
                    chosen.extend(found);
                }
            }
        }
        let mut policies: Vec<&str> = chosen.iter().map(|&index| candidates[index].resolved).collect();
        policies.sort_unstable();
        policies.dedup();
        if policies.len() > MOST_DRAWN { Err(Error::TooManyDrawn) } else { Ok(()) }
    }

    /// The standings to draw, in their order. If the ranking has none of those named, it gets the usual few.
    pub(crate) fn choose<'a>(&self, ranking: &'a Ranking, tier: Tier) -> Vec<&'a Standing> {
        let standings = &ranking.standings;
        let candidates: Vec<Candidate> = standings.iter().map(Candidate::of).collect();
        let mut chosen: Vec<usize> = match self {
            Self::Few => Vec::new(),
            Self::All => (0..standings.len()).collect(),
            Self::Named(names) => names.iter().flat_map(|name| matches(name, &candidates)).collect(),
        };
        if chosen.is_empty() {
            chosen = few(ranking, &candidates, tier);
        }
        chosen.sort_unstable();
        chosen.dedup();
        chosen.into_iter().map(|index| &standings[index]).collect()
    }
}

/// The indices of the standings that [`Drawn::Few`] draws.
fn few(ranking: &Ranking, candidates: &[Candidate], tier: Tier) -> Vec<usize> {
    let standings = &ranking.standings;
    if standings.len() <= MOST_WITHOUT_CHOOSING {
        return (0..standings.len()).collect();
    }
    let best_of = |name: &str| matches(name, candidates).first().copied();
    let best_classic = CLASSIC.into_iter().filter_map(best_of).min();
    let position = |policy: &str| standings.iter().position(|standing| standing.policy == policy);
    let is_clear = |winner: &&Winner| winner.lead.as_ref().is_some_and(|lead| lead.verdict == Verdict::Clear);
    let winners = ranking.winners.iter().filter(is_clear).filter_map(|winner| position(&winner.policy));
    let default = match tier {
        Tier::Device => best_of("default"),
        Tier::Ram => Registry::builtin().resolve_for_ram("default").ok().and_then(|policy| best_of(policy.name())),
    };
    let leading = [Some(0), default, best_of("lru"), best_classic].into_iter().flatten();

    let mut chosen = Vec::new();
    for index in leading.chain(winners).chain(0..standings.len()) {
        if chosen.len() < FEW && standings[index].rank.is_some() && !chosen.contains(&index) {
            chosen.push(index);
        }
    }
    chosen.extend(standings.iter().position(|standing| standing.rank.is_none()));
    chosen
}
