//! llama-server's `samplers` field: a chain of samplers, which is accepted if it gives what the engine's fixed one does.
//!
//! The names and letters are those of llama.cpp's `common/sampling.cpp`.

use hotseat_runner::Sampling;
use serde_json::Value;

use crate::fields::Fields;
use crate::refusal::{Refusal, Result};
use crate::unsupported::is_blank;

/// The longest chain that is looked at. llama.cpp has eleven samplers.
const LONGEST_CHAIN: usize = 64;

/// llama.cpp's samplers, in the order in which it applies them by default, as the engine does those that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sampler {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    Typical,
    TopP,
    MinP,
    Xtc,
    Temperature,
    Adaptive,
    Infill,
}

/// The engine's chain.
const OWN: [(Sampler, &str); 5] = [
    (Sampler::Penalties, "penalties"),
    (Sampler::TopK, "top_k"),
    (Sampler::TopP, "top_p"),
    (Sampler::MinP, "min_p"),
    (Sampler::Temperature, "temperature"),
];

pub(crate) fn names_in_order() -> [&'static str; 5] {
    OWN.map(|(_, name)| name)
}

impl Sampler {
    fn from_name(name: &str) -> Option<Self> {
        Some(match name.trim().to_ascii_lowercase().replace(['_', '-'], "").as_str() {
            "penalties" => Self::Penalties,
            "dry" => Self::Dry,
            "topnsigma" => Self::TopNSigma,
            "topk" => Self::TopK,
            "typp" | "typ" | "typical" | "typicalp" => Self::Typical,
            "topp" | "nucleus" => Self::TopP,
            "minp" => Self::MinP,
            "xtc" => Self::Xtc,
            "temperature" | "temp" => Self::Temperature,
            "adaptivep" => Self::Adaptive,
            "infill" => Self::Infill,
            _ => return None,
        })
    }

    fn from_letter(letter: char) -> Option<Self> {
        Some(match letter {
            'e' => Self::Penalties,
            'd' => Self::Dry,
            's' => Self::TopNSigma,
            'k' => Self::TopK,
            'y' => Self::Typical,
            'p' => Self::TopP,
            'm' => Self::MinP,
            'x' => Self::Xtc,
            't' => Self::Temperature,
            'a' => Self::Adaptive,
            'i' => Self::Infill,
            _ => return None,
        })
    }

    /// Whether it does anything at these settings. Those that the engine lacks are refused earlier unless they are off.
    fn is_active(self, sampling: &Sampling) -> bool {
        match self {
            Self::Penalties => {
                sampling.penalty_window > 0 && (sampling.repeat_penalty != 1.0 || subtracts_penalties(sampling))
            }
            Self::TopK => sampling.top_k > 0,
            Self::TopP => sampling.top_p < 1.0,
            Self::MinP => sampling.min_p > 0.0,
            Self::Temperature => sampling.temperature != 1.0,
            _ => false,
        }
    }

    /// Whether it leaves only the likeliest token.
    fn is_greedy(self, sampling: &Sampling) -> bool {
        match self {
            Self::TopK => sampling.top_k == 1,
            Self::Temperature => sampling.temperature <= 0.0,
            _ => false,
        }
    }
}

fn subtracts_penalties(sampling: &Sampling) -> bool {
    sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0
}

/// The request's chain, if it has one: a list of names, names between semicolons, or a letter for each.
/// Unknown names are skipped, as llama-server skips them: saved settings still name samplers that it has dropped.
pub(crate) fn chain(fields: &Fields) -> Result<Option<Vec<Sampler>>> {
    let chain: Vec<Sampler> = match fields.raw("samplers") {
        None => return Ok(None),
        Some(value) if is_blank(value) => return Ok(None),
        Some(Value::String(text)) if text.contains([';', ',']) || Sampler::from_name(text).is_some() => {
            text.split([';', ',']).filter_map(Sampler::from_name).collect()
        }
        Some(Value::String(letters)) => letters.chars().filter_map(Sampler::from_letter).collect(),
        Some(_) => {
            let names: Vec<String> = fields.require("samplers")?;
            names.iter().filter_map(|name| Sampler::from_name(name)).collect()
        }
    };
    if chain.len() > LONGEST_CHAIN {
        return Err(Refusal::field("samplers", format!("there may be {LONGEST_CHAIN} at most")));
    }
    Ok(Some(chain))
}

/// An editor names `infill` with the few samplers that it wants, whatever the server's defaults are. So in such a list,
/// those that are left out are switched off.
pub(crate) fn leave_out_beside_infill(fields: &Fields, sampling: &mut Sampling) -> Result<()> {
    let chain = chain(fields)?.unwrap_or_default();
    let Some(place) = chain.iter().position(|&sampler| sampler == Sampler::Infill) else { return Ok(()) };
    if chain[place + 1..].iter().any(|&later| later == Sampler::Infill || later.is_active(sampling)) {
        return Err(Refusal::field("samplers", "`infill` is supported only after all others; move it to the end"));
    }
    for (sampler, _) in OWN {
        match sampler {
            _ if chain.contains(&sampler) => {}
            Sampler::Penalties => sampling.penalty_window = 0,
            Sampler::TopK => sampling.top_k = 0,
            Sampler::TopP => sampling.top_p = 1.0,
            Sampler::MinP => sampling.min_p = 0.0,
            Sampler::Temperature => sampling.temperature = 1.0,
            _ => {}
        }
    }
    Ok(())
}

/// Whether two active samplers, `first` and then `second`, give what they do in the engine's order and once each.
fn may_precede(first: Sampler, second: Sampler, sampling: &Sampling) -> bool {
    match (first, second) {
        _ if first < second => true,
        // Each keeps the likeliest tokens down to a mark that neither moves.
        (Sampler::TopK | Sampler::MinP, Sampler::TopK) | (Sampler::MinP, Sampler::MinP) => true,
        // Scaling the logits keeps their ranks.
        (Sampler::Temperature, Sampler::TopK) => true,
        // The repeat penalty is a scaling too.
        (Sampler::Temperature, Sampler::Penalties) => sampling.temperature > 0.0 && !subtracts_penalties(sampling),
        _ => false,
    }
}

fn gives_the_same(chain: &[Sampler], sampling: &Sampling) -> bool {
    let active: Vec<Sampler> = chain.iter().copied().filter(|sampler| sampler.is_active(sampling)).collect();
    // If only the likeliest token is left in the end, just the penalties matter: no other sampler changes which it is.
    let is_greedy = active.iter().any(|sampler| sampler.is_greedy(sampling));
    let matters = |sampler: Sampler| sampler.is_active(sampling) && (!is_greedy || sampler == Sampler::Penalties);
    if OWN.iter().any(|(own, _)| matters(*own) && !active.contains(own)) {
        return false;
    }
    for (index, &second) in active.iter().enumerate() {
        if matters(second) && !active[..index].iter().all(|&first| may_precede(first, second, sampling)) {
            return false;
        }
    }
    true
}

/// Refuses `samplers` and `min_keep` if they would change the result. That depends on the model's defaults too.
pub(crate) fn check(fields: &Fields, sampling: &Sampling) -> Result<()> {
    if let Some(chain) = chain(fields)?
        && !gives_the_same(&chain, sampling)
    {
        let active: Vec<&str> = OWN.iter().filter(|(own, _)| own.is_active(sampling)).map(|(_, name)| *name).collect();
        let problem = format!(
            "this list would change the result, and only one order is supported; leave it out, or list those in use \
             as {}",
            active.join(", ")
        );
        return Err(Refusal::field("samplers", problem));
    }
    let keeps_one = |count: &Value| is_blank(count) || count.as_f64().is_some_and(|count| count <= 1.0);
    let is_filtered = Sampler::TopP.is_active(sampling) || Sampler::MinP.is_active(sampling);
    if is_filtered && !fields.raw("min_keep").is_none_or(keeps_one) {
        return Err(Refusal::field("min_keep", "it is not supported, except as 1 or less"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: usize = 12;

    fn softmax(logits: &[f64]) -> Vec<f64> {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        logits.iter().map(|logit| logit.exp() / total).collect()
    }

    /// What a chain leaves of each token's probability, by the samplers' definitions. Even tokens have occurred once.
    fn distribution(chain: &[Sampler], sampling: &Sampling, mut logits: Vec<f64>) -> Vec<f64> {
        for sampler in chain {
            let shares = softmax(&logits);
            let best = shares.iter().copied().fold(0.0, f64::max);
            for (token, logit) in logits.iter_mut().enumerate() {
                let likelier = shares.iter().filter(|share| **share > shares[token]);
                let is_cut = match sampler {
                    Sampler::TopK => sampling.top_k > 0 && likelier.count() >= sampling.top_k,
                    Sampler::TopP => sampling.top_p < 1.0 && likelier.sum::<f64>() >= sampling.top_p.into(),
                    Sampler::MinP => shares[token] < best * f64::from(sampling.min_p),
                    Sampler::Temperature => sampling.temperature == 0.0 && shares[token] < best,
                    _ => false,
                };
                if is_cut {
                    *logit = f64::NEG_INFINITY;
                } else if *sampler == Sampler::Temperature && sampling.temperature > 0.0 {
                    *logit /= f64::from(sampling.temperature);
                } else if *sampler == Sampler::Penalties && token % 2 == 0 {
                    *logit = *logit / f64::from(sampling.repeat_penalty) - f64::from(sampling.presence_penalty);
                }
            }
        }
        softmax(&logits)
    }

    /// Every chain of the engine's samplers in which none occurs twice.
    fn chains() -> Vec<Vec<Sampler>> {
        let mut chains = vec![Vec::new()];
        let mut next = 0;
        while let Some(chain) = chains.get(next).cloned() {
            for (sampler, _) in OWN.iter().filter(|(sampler, _)| !chain.contains(sampler)) {
                chains.push([&chain[..], &[*sampler]].concat());
            }
            next += 1;
        }
        chains
    }

    #[test]
    fn a_chain_is_accepted_exactly_if_it_leaves_the_same_probabilities() {
        // Positive logits, from nearly flat to steep.
        let mut rows: Vec<Vec<f64>> = (1..200)
            .map(|row| {
                let logit = |token: usize| ((row * 31 + token * token * 17) as f64).sin().powi(2) * row as f64 / 30.0;
                (0..TOKENS).map(logit).collect()
            })
            .collect();
        // One in which the penalties lift to the top a token that every filter would have cut.
        rows.push(vec![3.0, 1.5, 3.01, 0.1, 3.02, 0.2, 3.03, 0.3, 3.04, 0.4, 3.05, 0.5]);
        let changes: [fn(&mut Sampling); 7] = [
            |_| (),
            |sampling| sampling.temperature = 1.0,
            |sampling| sampling.temperature = 0.0,
            |sampling| sampling.top_k = 1,
            |sampling| sampling.top_p = 1.0,
            |sampling| sampling.presence_penalty = 0.0,
            |sampling| sampling.repeat_penalty = 1.0,
        ];
        for change in changes {
            let mut sampling = Sampling::default();
            sampling.temperature = 0.6;
            sampling.top_k = 5;
            sampling.top_p = 0.85;
            sampling.min_p = 0.35;
            sampling.repeat_penalty = 1.5;
            sampling.presence_penalty = 0.7;
            change(&mut sampling);
            for chain in chains() {
                let agrees = |row: &Vec<f64>| {
                    let want = distribution(&OWN.map(|(own, _)| own), &sampling, row.clone());
                    let got = distribution(&chain, &sampling, row.clone());
                    want.iter().zip(got).all(|(want, got)| (want - got).abs() < 1e-9)
                };
                assert_eq!(gives_the_same(&chain, &sampling), rows.iter().all(agrees), "{chain:?} at {sampling:?}");
            }
        }
    }
}
