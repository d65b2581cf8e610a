//! The policies and sizes that some studies have in common, and their figures across those studies.

use std::collections::{HashMap, HashSet};

use hotseat_cache_policies::replay::Size;

use super::Samples;
use crate::statistics::Figure;
use crate::{Contender, Error, Estimate, Measure, Study, text};

pub(super) struct Field<'a> {
    pub(super) measure: Measure,
    /// The smallest first, each once.
    pub(super) sizes: Vec<Size>,
    /// In the order in which they were given, each policy once.
    pub(super) entrants: Vec<Entrant<'a>>,
    /// For each size, the index of its layout in each study.
    layouts: Vec<Vec<usize>>,
}

pub(super) struct Entrant<'a> {
    pub(super) label: &'a str,
    pub(super) aliases: Vec<&'a str>,
    pub(super) resolved: &'a str,
    pub(super) is_bound: bool,
    /// Its results in each study.
    contenders: Vec<&'a Contender>,
}

/// A paired comparison of two entrants at one size.
pub(super) struct Comparison {
    /// By how much the first is better.
    pub(super) amount: Estimate,
    pub(super) samples: Samples,
    /// On how many traces the first is better.
    pub(super) traces_ahead: usize,
}

impl<'a> Field<'a> {
    pub(super) fn new(studies: &'a [Study], measure: Measure) -> Result<Self, Error> {
        let first = studies.first().ok_or(Error::NothingInCommon)?;
        if measure != Measure::Time
            && let Some(study) = studies.iter().find(|study| !study.counts().contains(&measure))
        {
            let names: Vec<&str> = study.counts().iter().chain([&Measure::Time]).map(|own| own.name()).collect();
            return Err(Error::OtherTier { measure: measure.name(), known: text::list(&names) });
        }
        if studies.iter().any(|study| study.tier != first.tier) {
            return Err(Error::NothingInCommon);
        }
        if let Some(study) = studies.iter().find(|study| measure.parts(study.any_outcome()).is_none()) {
            return Err(Error::NoTime { trace: study.source.name.clone() });
        }
        let mut field = Self { measure, sizes: Vec::new(), entrants: entrants(studies), layouts: Vec::new() };

        let mut ascending: Vec<_> = first.layouts.iter().collect();
        ascending.sort_by_key(|layout| layout.geometry.slots());
        let mut seen = HashSet::new();
        for layout in ascending {
            let index_in = |study: &Study| study.layouts.iter().position(|other| other.size == layout.size);
            if seen.insert(layout.size.to_string())
                && let Some(indices) = studies.iter().map(index_in).collect()
            {
                field.sizes.push(layout.size.clone());
                field.layouts.push(indices);
            }
        }
        if field.sizes.is_empty() || field.entrants.is_empty() {
            return Err(Error::NothingInCommon);
        }
        Ok(field)
    }

    /// An entrant's figure at each size.
    pub(super) fn estimates(&self, entrant: usize) -> Vec<Estimate> {
        (0..self.sizes.len()).map(|size| Estimate::across(&self.terms(entrant, size))).collect()
    }

    pub(super) fn compare(&self, first: usize, second: usize, size: usize) -> Comparison {
        let sign = if self.measure == Measure::Time { 1.0 } else { -1.0 };
        let pairs = self.terms(first, size).into_iter().zip(self.terms(second, size));
        let leads: Vec<Figure> = pairs.map(|(own, others)| own.minus(&others).times(sign)).collect();
        let mut comparison =
            Comparison { amount: Estimate::across(&leads), samples: Samples::Requests, traces_ahead: 0 };
        // A tie times a negative sign is -0, which would print so. Adding 0 makes it 0.
        comparison.amount.value += 0.0;

        let pairs = self.figures(first, size).into_iter().zip(self.figures(second, size));
        let pairs: Vec<(f64, f64)> = pairs.map(|(own, others)| (own.value, others.value)).collect();
        comparison.traces_ahead = pairs.iter().filter(|(own, others)| sign * (own - others) > 0.0).count();

        if comparison.amount.margin.is_none() && pairs.len() > 1 {
            comparison.samples = Samples::Traces;
            comparison.amount.margin = if self.measure == Measure::Time {
                // Speeds are compared by their ratio on each trace. The interval of its logarithm is scaled to tok/s.
                let logarithms: Vec<f64> = pairs.iter().map(|(own, others)| (own / others).ln()).collect();
                let logarithm = Estimate::mean_of(&logarithms);
                let scale = if logarithm.value == 0.0 { 0.0 } else { comparison.amount.value / logarithm.value };
                logarithm.margin.map(|margin| margin * scale.abs())
            } else {
                Estimate::mean_of(&leads.iter().map(|lead| lead.value).collect::<Vec<_>>()).margin
            };
        }
        comparison
    }

    /// An entrant's figure at one size in each study.
    fn figures(&self, entrant: usize, size: usize) -> Vec<Figure> {
        let outcomes = self.entrants[entrant].contenders.iter().zip(&self.layouts[size]);
        outcomes.filter_map(|(contender, &layout)| self.measure.figure(&contender.outcomes[layout])).collect()
    }

    /// A term for each study, whose plain mean is the entrant's figure across them.
    ///
    /// For counts these are the studies' own figures. For speeds each is rescaled to the geometric mean, since a change
    /// of 1% on any one trace moves that mean alike.
    fn terms(&self, entrant: usize, size: usize) -> Vec<Figure> {
        let figures = self.figures(entrant, size);
        if self.measure != Measure::Time || figures.len() == 1 {
            return figures;
        }
        let mean = (figures.iter().map(|figure| figure.value.ln()).sum::<f64>() / figures.len() as f64).exp();
        figures.iter().map(|figure| figure.rescaled_to(mean)).collect()
    }
}

/// The policies that every study has. Those that are the same become one entrant.
fn entrants(studies: &[Study]) -> Vec<Entrant<'_>> {
    let by_label: Vec<HashMap<&str, &Contender>> = studies
        .iter()
        .map(|study| study.contenders.iter().map(|contender| (contender.label.as_str(), contender)).collect())
        .collect();
    let mut entrants: Vec<Entrant> = Vec::new();
    let mut by_resolved: HashMap<&str, Vec<usize>> = HashMap::new();
    for contender in &studies[0].contenders {
        let label = contender.label.as_str();
        let Some(contenders) = by_label.iter().map(|study| study.get(label).copied()).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        let namesakes = by_resolved.entry(&contender.resolved).or_default();
        match namesakes.iter().find(|&&index| have_same_counts(&entrants[index].contenders, &contenders)) {
            Some(&index) => {
                let entrant = &mut entrants[index];
                if entrant.label != label && !entrant.aliases.contains(&label) {
                    entrant.aliases.push(label);
                }
            }
            None => {
                namesakes.push(entrants.len());
                let resolved = &contender.resolved;
                entrants.push(Entrant {
                    label,
                    aliases: Vec::new(),
                    resolved,
                    is_bound: contender.is_bound,
                    contenders,
                });
            }
        }
    }
    entrants
}

/// A name is not enough to tell that two policies are the same: `recorded` has that of the run's first policy, which
/// the run may have swapped.
fn have_same_counts(first: &[&Contender], second: &[&Contender]) -> bool {
    let totals = |contenders: &[&Contender]| -> Vec<_> {
        let outcomes = contenders.iter().flat_map(|contender| &contender.outcomes);
        outcomes.map(|outcome| (outcome.total, outcome.ram.as_ref().map(|ram| ram.total))).collect()
    };
    totals(first) == totals(second)
}
