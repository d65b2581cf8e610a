//! `-ot`: placement by GGUF's tensor names. What moves is a layer's experts, the rest of a layer, or the output.

// Patterns are written for C++'s `std::regex`, which has look-ahead.
use fancy_regex::Regex;

use super::Described;
use super::outline::Outline;
use super::placement::{HOST, Placement};
use crate::{Error, Result};

/// How llama.cpp's back ends and ours name their GPUs, before the number.
const GPU_FAMILIES: [&str; 10] = ["cuda", "wgpu", "vulkan", "rocm", "hip", "metal", "mtl", "sycl", "musa", "cann"];

/// Whether some back end could call a GPU by this name, which is in lower case.
pub(crate) fn is_gpu_name(name: &str) -> bool {
    GPU_FAMILIES.contains(&name.trim_end_matches(|sign: char| sign.is_ascii_digit()))
}

/// Where a rule sends a tensor. The host is the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    /// By its index among the devices in use.
    Device(usize),
    /// The GPU of the tensor's layer. It stands for one that is named but not in use.
    GpuOfLayer,
}

/// Where the parts of a layer are sent, if they are named.
#[derive(Clone, Copy)]
struct LayerTargets {
    dense: Option<Target>,
    experts: Option<Target>,
}

#[derive(Default)]
pub(super) struct Overrides {
    layers: Vec<LayerTargets>,
    output: Option<Target>,
    pub(super) warnings: Vec<String>,
}

struct Rule<'a> {
    pattern: &'a str,
    regex: Regex,
    target: Target,
    has_matched: bool,
}

/// The target of the first rule that matches.
fn find(rules: &mut [Rule], name: &str) -> Option<Target> {
    let rule = rules.iter_mut().find(|rule| matches!(rule.regex.is_match(name), Ok(true)))?;
    rule.has_matched = true;
    Some(rule.target)
}

impl Target {
    /// A line that was written for another machine names that machine's GPUs, so those get a warning and no error.
    fn named(name: &str, devices: &[Described], warnings: &mut Vec<String>) -> Result<Self> {
        let ids: Vec<&str> = devices.iter().map(|device| &*device.info.id).collect();
        let lower_case = name.to_ascii_lowercase();
        if let Some(index) = ids.iter().position(|id| id.eq_ignore_ascii_case(name)) {
            return Ok(Self::Device(index));
        }
        // llama.cpp names kinds of memory, and has several in RAM: `CPU_REPACK` and `CUDA_Host`, for two.
        if lower_case.starts_with("cpu_") || lower_case.ends_with("_host") {
            return Ok(Self::Device(HOST));
        }
        if !is_gpu_name(&lower_case) {
            return Err(Error::Options(format!("-ot names `{name}`, but the devices in use are {}", ids.join(", "))));
        }
        let has_gpu = devices.len() > 1;
        let stand_in = if has_gpu { "each layer's own GPU" } else { "the CPU, since no GPU is" };
        let warning = format!("-ot names {name}, which is not in use; it stands for {stand_in}");
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
        Ok(if has_gpu { Self::GpuOfLayer } else { Self::Device(HOST) })
    }

    /// The device's index, for a tensor whose layer is otherwise on `device`. A layer on the CPU takes the first GPU.
    fn device(self, device: usize) -> usize {
        match self {
            Self::Device(index) => index,
            Self::GpuOfLayer => device.max(HOST + 1),
        }
    }
}

impl Overrides {
    pub(super) fn new(given: &[(String, String)], outline: &Outline, devices: &[Described]) -> Result<Self> {
        let mut overrides = Self::default();
        let rules = &mut Vec::new();
        for (pattern, device) in given {
            let regex = Regex::new(pattern).map_err(|error| Error::Options(format!("-ot {pattern}: {error}")))?;
            let target = Target::named(device, devices, &mut overrides.warnings)?;
            rules.push(Rule { pattern, regex, target, has_matched: false });
        }
        let mut divided = 0;
        for (index, layer) in outline.layers.iter().enumerate() {
            let named = layer
                .tensors
                .iter()
                .filter_map(|(name, bytes)| Some((find(rules, &format!("blk.{index}.{name}.weight"))?, *bytes)));
            let (targets, sizes): (Vec<Target>, Vec<u64>) = named.unzip();
            let dense = targets.first().copied().filter(|_| 2 * sizes.iter().sum::<u64>() > layer.dense.bytes);

            let mut part = |part| find(rules, &format!("blk.{index}.ffn_{part}_exps.weight"));
            let parts = if layer.expert.bytes > 0 {
                [part("gate").or(part("gate_up")), part("up").or(part("gate_up")), part("down")]
            } else {
                [None; 3]
            };
            let experts = parts.into_iter().flatten().min();
            divided += usize::from(parts != [experts; 3] || ![0, layer.tensors.len()].contains(&targets.len()));
            overrides.layers.push(LayerTargets { dense, experts });
        }
        overrides.output = find(rules, "output.weight");
        let is_gpu = |target| target != Target::Device(HOST);
        if find(rules, "token_embd.weight").is_some_and(is_gpu) {
            overrides.warnings.push("-ot cannot move the embeddings, which are looked up on the CPU".into());
        }
        let has_ngram_table = outline.ngram_table_bytes > 0;
        if has_ngram_table && find(rules, "per_layer_token_embd.weight").is_some_and(is_gpu) {
            overrides.warnings.push("-ot cannot move the n-gram table, which is looked up on the CPU".into());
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
        for (place, targets) in placement.layers.iter_mut().zip(&self.layers) {
            let dense = targets.dense.map(|target| target.device(place.device));
            let experts = targets.experts.map(|target| target.device(place.device));
            let on_host = experts.unwrap_or(place.experts) == HOST;
            place.device = experts.filter(|&device| device != HOST).or(dense).unwrap_or(place.device);
            place.experts = if on_host { HOST } else { place.device };
        }
        placement.output = self.output.map_or(placement.output, |target| target.device(placement.output));
    }
}
