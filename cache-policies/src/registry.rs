//! Policies by name: `slru:protected=0.8`.

use std::fmt;
use std::ops::RangeInclusive;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use crate::per_layer::PerLayer;
use crate::{Error, Geometry, Policy, policies};

/// A number that tunes a policy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in a specification.
    pub name: &'static str,
    /// Its value where none is given.
    pub default: f64,
    /// The values that it may take.
    pub range: RangeInclusive<f64>,
    /// Whether it takes only whole numbers.
    pub whole: bool,
    /// What it means.
    pub help: &'static str,
}

/// Something that a policy needs, and that a run or a trace may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// [`Event::weights`](crate::Event::weights).
    Weights,
    /// [`Event::next_uses`](crate::Event::next_uses), which only a replay has. Such a policy is a bound, so its
    /// uploads have no limit.
    Future,
    /// [`DecodeToken::scores`](crate::DecodeToken::scores), which a run computes only on request.
    Scores,
    /// [`DecodeToken::look_ahead`](crate::DecodeToken::look_ahead), likewise.
    LookAhead,
}

/// The parameter that every policy has.
const PER_LAYER: &str = "per-layer";

type Build = dyn Fn(&Setup) -> Box<dyn Policy> + Send + Sync;

/// A policy's name, description, parameters and constructor.
#[derive(Clone)]
pub struct PolicyKind {
    name: &'static str,
    summary: &'static str,
    parameters: Vec<Parameter>,
    inputs: Vec<Input>,
    /// Those of `inputs` that a replay may lack.
    optional_inputs: Vec<Input>,
    is_per_layer_by_default: bool,
    build: Arc<Build>,
}

impl PolicyKind {
    /// A kind without parameters.
    pub fn new<P: Policy + 'static>(
        name: &'static str,
        summary: &'static str,
        build: impl Fn(&Setup) -> P + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            summary,
            parameters: Vec::new(),
            inputs: Vec::new(),
            optional_inputs: Vec::new(),
            is_per_layer_by_default: false,
            build: Arc::new(move |setup| Box::new(build(setup))),
        }
    }

    /// Adds a parameter, which the constructor reads with [`Setup::parameter`].
    #[must_use]
    pub fn parameter(
        mut self,
        name: &'static str,
        default: f64,
        range: RangeInclusive<f64>,
        help: &'static str,
    ) -> Self {
        self.parameters.push(Parameter { name, default, range, whole: false, help });
        self
    }

    /// The same for one that takes only whole numbers.
    #[must_use]
    pub fn whole_parameter(
        mut self,
        name: &'static str,
        default: u32,
        range: RangeInclusive<u32>,
        help: &'static str,
    ) -> Self {
        let range = (*range.start()).into()..=(*range.end()).into();
        self.parameters.push(Parameter { name, default: default.into(), range, whole: true, help });
        self
    }

    /// Divides the slots among the layers unless a specification says `per-layer=0`.
    #[must_use]
    pub(crate) fn per_layer_by_default(self) -> Self {
        Self { is_per_layer_by_default: true, ..self }
    }

    /// Declares an input, so that the policy is refused where that is absent.
    #[must_use]
    pub fn needing(mut self, input: Input) -> Self {
        self.inputs.push(input);
        self
    }

    /// Declares an input that a live run computes, but without which the policy can still be replayed.
    #[must_use]
    pub(crate) fn preferring(mut self, input: Input) -> Self {
        self.optional_inputs.push(input);
        self.needing(input)
    }

    /// Whether it can replay a trace that lacks an input, if perhaps less well.
    pub fn can_do_without(&self, input: Input) -> bool {
        !self.needs(input) || self.optional_inputs.contains(&input)
    }

    /// Whether it has declared an input.
    pub fn needs(&self, input: Input) -> bool {
        self.inputs.contains(&input)
    }

    /// The name that selects it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its rule in a sentence.
    pub fn summary(&self) -> &'static str {
        self.summary
    }

    /// Its parameters.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    fn unusable(&self, problem: String) -> Error {
        Error::Unusable { policy: self.name.to_owned(), problem }
    }
}

/// What a policy's constructor is given.
#[non_exhaustive]
pub struct Setup<'a> {
    /// The cache that the policy will manage.
    pub geometry: &'a Geometry,
    choice: &'a PolicyChoice,
}

impl Setup<'_> {
    /// Each key's uses in an earlier run, if a profile was given.
    pub fn profile(&self) -> Option<&[u64]> {
        self.choice.profile()
    }

    /// A parameter's value, already checked against its range.
    ///
    /// # Panics
    /// If the policy's own [`PolicyKind`] does not declare it.
    pub fn parameter(&self, name: &str) -> f64 {
        let at = self.choice.kind.parameters.iter().position(|parameter| parameter.name == name);
        self.choice.values[at.unwrap_or_else(|| panic!("the policy reads `{name}` without declaring it"))]
    }
}

/// A policy with a value for every parameter. It displays as a specification that spells them all out.
#[derive(Clone)]
pub struct PolicyChoice {
    kind: PolicyKind,
    values: Vec<f64>,
    per_layer: bool,
    profile: Option<Arc<[u64]>>,
}

// Released types that hold a choice are both, and must stay so. A choice never changes, and only the function that
// builds its policy keeps the compiler from seeing that.
impl UnwindSafe for PolicyChoice {}
impl RefUnwindSafe for PolicyChoice {}

impl PolicyChoice {
    /// The policy's name, without parameters.
    pub fn name(&self) -> &'static str {
        self.kind.name
    }

    /// The policy's description.
    pub fn kind(&self) -> &PolicyKind {
        &self.kind
    }

    /// The same, given each expert's uses in an earlier run, layer by layer, as
    /// [`Trace::profile`](crate::trace::Trace::profile) counts them.
    #[must_use]
    pub fn with_profile(self, uses: Arc<[u64]>) -> Self {
        Self { profile: Some(uses), ..self }
    }

    /// The profile that it was given.
    pub fn profile(&self) -> Option<&[u64]> {
        self.profile.as_deref()
    }

    /// Refuses the policy unless every input that it cannot do without `is_provided`.
    pub(crate) fn check_inputs(&self, is_provided: impl Fn(Input) -> bool) -> Result<(), Error> {
        for &input in &self.kind.inputs {
            if !is_provided(input) && !self.kind.can_do_without(input) {
                self.check_without(input)?;
            }
        }
        Ok(())
    }

    /// Refuses the policy if it needs an input that is absent.
    pub fn check_without(&self, input: Input) -> Result<(), Error> {
        match input {
            _ if !self.kind.needs(input) => Ok(()),
            Input::Weights => Err(self.kind.unusable("it needs router weights, and the trace has none".into())),
            Input::Future => {
                Err(self.kind.unusable("it needs the future, so it runs only in a replay (`compare`)".into()))
            }
            Input::Scores => Err(self.kind.unusable(
                "it needs every router score, and the trace has none; record one with `--signals scores`".into(),
            )),
            Input::LookAhead => Err(self.kind.unusable(
                "it needs the look-ahead, and the trace has none; record one with `--signals look-ahead`".into(),
            )),
        }
    }

    pub(crate) fn build(&self, geometry: &Geometry) -> Result<Box<dyn Policy>, Error> {
        if let Some(profile) = self.profile().filter(|profile| profile.len() != geometry.keys()) {
            let problem = format!(
                "the profile has {} experts and the model {}; record one from this model",
                profile.len(),
                geometry.keys()
            );
            return Err(self.kind.unusable(problem));
        }
        let build = |geometry: &Geometry| (self.kind.build)(&Setup { geometry, choice: self });
        Ok(if self.per_layer { Box::new(PerLayer::new(geometry, build)) } else { build(geometry) })
    }

    fn set(&mut self, setting: &str) -> Result<(), Error> {
        let kind = &self.kind;
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        let (name, value) = (name.trim(), value.trim());
        if name.eq_ignore_ascii_case(PER_LAYER) {
            self.per_layer = value != "0";
            return if ["", "0", "1"].contains(&value) {
                Ok(())
            } else {
                Err(kind.unusable(format!("`{name}` takes 0 or 1")))
            };
        }
        let Some(at) = kind.parameters.iter().position(|parameter| parameter.name.eq_ignore_ascii_case(name)) else {
            let known: Vec<_> = kind.parameters.iter().map(|parameter| parameter.name).chain([PER_LAYER]).collect();
            let known = known.join(", ");
            return Err(kind.unusable(format!("no parameter `{name}`; it takes {known}")));
        };
        let Parameter { range, whole, .. } = &kind.parameters[at];
        let fits = |value: &f64| range.contains(value) && !(*whole && value.fract() != 0.0);
        self.values[at] = value.parse().ok().filter(fits).ok_or_else(|| {
            let number = if *whole { "whole number" } else { "number" };
            kind.unusable(format!("`{name}` takes a {number} from {} to {}, not `{value}`", range.start(), range.end()))
        })?;
        Ok(())
    }
}

impl fmt::Display for PolicyChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.kind.name)?;
        self.kind.parameters.iter().zip(&self.values).try_for_each(|(p, value)| write!(f, ":{}={value}", p.name))?;
        if self.per_layer || self.kind.is_per_layer_by_default {
            write!(f, ":{PER_LAYER}={}", u8::from(self.per_layer))?;
        }
        Ok(())
    }
}

impl fmt::Debug for PolicyChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The policies that can be chosen by name.
#[derive(Clone)]
pub struct Registry {
    kinds: Vec<PolicyKind>,
}

impl Registry {
    /// The policies that come with Hotseat.
    pub fn builtin() -> Self {
        Self { kinds: policies::builtin() }
    }

    /// Adds a policy, in place of any of the same name.
    pub fn register(&mut self, kind: PolicyKind) {
        self.kinds.retain(|known| !known.name.eq_ignore_ascii_case(kind.name));
        self.kinds.push(kind);
    }

    /// Every registered policy.
    pub fn kinds(&self) -> &[PolicyKind] {
        &self.kinds
    }

    /// Parses `NAME[:key=value...]`. The name `default` stands for the policy used when none is named.
    pub fn resolve(&self, specification: &str) -> Result<PolicyChoice, Error> {
        self.resolve_with_default(specification, policies::DEFAULT)
    }

    /// The same for a [`RamCache`](crate::RamCache), which has a `default` of its own.
    pub fn resolve_for_ram(&self, specification: &str) -> Result<PolicyChoice, Error> {
        self.resolve_with_default(specification, policies::RAM_DEFAULT)
    }

    fn resolve_with_default(&self, specification: &str, default: &str) -> Result<PolicyChoice, Error> {
        let mut parts = specification.split(':');
        let name = parts.next().unwrap_or_default().trim();
        let wanted = if name.eq_ignore_ascii_case("default") { default } else { name };
        let kind = self.kinds.iter().find(|kind| kind.name.eq_ignore_ascii_case(wanted)).ok_or_else(|| {
            let known: Vec<_> = self.kinds.iter().map(PolicyKind::name).collect();
            Error::UnknownPolicy { name: name.to_owned(), known: known.join(", ") }
        })?;
        let values = kind.parameters.iter().map(|parameter| parameter.default).collect();
        let mut choice =
            PolicyChoice { kind: kind.clone(), values, per_layer: kind.is_per_layer_by_default, profile: None };
        parts.try_for_each(|setting| choice.set(setting))?;
        Ok(choice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_specification_is_resolved_or_explained() {
        let resolve = |text| Registry::builtin().resolve(text).map(|choice| choice.to_string());
        assert_eq!(resolve("SLRU: protected = 0.8").unwrap(), "slru:protected=0.8");
        for (text, cause) in [
            ("lur", "pinned"),
            ("slru:protected=7", "from 0 to 1"),
            ("slru:protected=NaN", "from 0 to 1"),
            ("slru:protected", "from 0 to 1"),
            ("default:lead=2.5", "whole number from 0 to 4096"),
            ("slru:size=1", "it takes protected"),
        ] {
            let message = resolve(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
