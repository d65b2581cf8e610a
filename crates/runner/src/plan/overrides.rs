//! `-ot`: placement by GGUF's tensor names. What moves is a layer's experts, the rest of a layer, or the output.

use regex::Regex;

use super::Described;
use super::outline::Outline;
use super::placement::{HOST, Placement};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Overrides {
    /// For each layer the device of its dense part and of its experts, where they are named.
    layers: Vec<[Option<usize>; 2]>,
    output: Option<usize>,
    pub(super) warnings: Vec<String>,
}

struct Rule<'a> {
    pattern: &'a str,
    regex: Regex,
    device: usize,
    has_matched: bool,
}

/// The device of the first rule that matches.
fn find(rules: &mut [Rule], name: &str) -> Option<usize> {
    let rule = rules.iter_mut().find(|rule| rule.regex.is_match(name))?;
    rule.has_matched = true;
    Some(rule.device)
}

impl<'a> Rule<'a> {
    fn new((pattern, device): &'a (String, String), devices: &[Described]) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|error| Error::Options(format!("-ot {pattern}: {error}")))?;
        let ids: Vec<&str> = devices.iter().map(|device| &*device.info.id).collect();
        let absent = || Error::Options(format!("-ot names `{device}`, but the devices in use are {}", ids.join(", ")));
        let device = ids.iter().position(|id| id.eq_ignore_ascii_case(device)).ok_or_else(absent)?;
        Ok(Self { pattern, regex, device, has_matched: false })
    }
}

impl Overrides {
    pub(super) fn new(rules: &[(String, String)], outline: &Outline, devices: &[Described]) -> Result<Self> {
        let rules = &mut rules.iter().map(|rule| Rule::new(rule, devices)).collect::<Result<Vec<_>>>()?;
        let (mut overrides, mut divided) = (Self::default(), 0);
        for (index, layer) in outline.layers.iter().enumerate() {
            let named = layer
                .tensors
                .iter()
                .filter_map(|(name, bytes)| Some((find(rules, &format!("blk.{index}.{name}.weight"))?, *bytes)));
            let (targets, sizes): (Vec<usize>, Vec<u64>) = named.unzip();
            let dense = targets.first().copied().filter(|_| 2 * sizes.iter().sum::<u64>() > layer.dense.bytes);

            let mut part = |part| find(rules, &format!("blk.{index}.ffn_{part}_exps.weight"));
            let parts = if layer.expert.bytes > 0 {
                [part("gate").or(part("gate_up")), part("up").or(part("gate_up")), part("down")]
            } else {
                [None; 3]
            };
            let experts = parts.into_iter().flatten().min();
            divided += usize::from(parts != [experts; 3] || ![0, layer.tensors.len()].contains(&targets.len()));
            overrides.layers.push([dense, experts]);
        }
        overrides.output = find(rules, "output.weight");
        if find(rules, "token_embd.weight").is_some_and(|device| device != HOST) {
            overrides.warnings.push("-ot cannot move the embeddings, which are looked up on the CPU".into());
        }
        if divided > 0 {
            overrides.warnings.push(format!(
                "-ot divides what moves as one in {divided} layers: experts go if any of their tensors matches, and the rest of a layer if most of its bytes do"
            ));
        }
        let unused = rules.iter().filter(|rule| !rule.has_matched);
        overrides.warnings.extend(unused.map(|rule| {
            format!("-ot {} matches no matrix; names are GGUF's, as in blk.0.ffn_up_exps.weight", rule.pattern)
        }));
        Ok(overrides)
    }

    /// Experts that are sent to a GPU take their layer with them.
    pub(super) fn apply(&self, placement: &mut Placement) {
        for (place, &[dense, experts]) in placement.layers.iter_mut().zip(&self.layers) {
            let on_host = experts.unwrap_or(place.experts) == HOST;
            place.device = experts.filter(|&device| device != HOST).or(dense).unwrap_or(place.device);
            place.experts = if on_host { HOST } else { place.device };
        }
        placement.output = self.output.unwrap_or(placement.output);
    }
}
