//! The tools on offer, and which kinds of value a tool's JSON schema allows at a place in its arguments.

use std::sync::Arc;

use serde_json::Value;

/// The most subschemas that are looked at for one value, and the most that may be open at once. References can make a
/// small schema as large or as deep as they like.
const MOST_VISITS: usize = 4096;
const DEEPEST: usize = 256;

pub(in crate::reply) struct Tool {
    pub(super) name: String,
    parameters: Value,
}

impl Tool {
    /// From tools in the form of OpenAI's API. The longest name comes first, since another may be the start of it.
    pub(in crate::reply) fn list(offered: Vec<Value>) -> Vec<Arc<Self>> {
        let mut tools = Vec::new();
        for mut tool in offered {
            let parameters = tool.pointer_mut("/function/parameters").map(Value::take).unwrap_or_default();
            if let Some(name) = tool["function"]["name"].as_str() {
                tools.push(Arc::new(Self { name: name.to_owned(), parameters }));
            }
        }
        tools.sort_by_key(|tool| std::cmp::Reverse(tool.name.len()));
        tools
    }

    /// `name` may be in the namespace in which gpt-oss is shown its tools.
    pub(in crate::reply) fn find(tools: &[Arc<Self>], name: &str) -> Option<Arc<Self>> {
        let named = |name: &str| tools.iter().find(|tool| tool.name == name).cloned();
        named(name).or_else(|| named(name.strip_prefix("functions.")?))
    }

    pub(super) fn required(&self) -> impl Iterator<Item = &str> {
        list(&self.parameters["required"]).iter().filter_map(Value::as_str)
    }
}

/// A step from an object or a list to one of its values.
#[derive(Clone)]
pub(super) enum Step {
    Key(String),
    Index(usize),
}

/// Where a value stands in a call's arguments. By default the tool is not known.
#[derive(Clone, Default)]
pub(super) struct Place {
    tool: Option<Arc<Tool>>,
    pub(super) path: Vec<Step>,
}

impl Place {
    /// The place of the whole object of arguments.
    pub(super) fn arguments(tool: &Arc<Tool>) -> Self {
        Self { tool: Some(Arc::clone(tool)), path: Vec::new() }
    }

    pub(super) fn argument(tool: &Arc<Tool>, key: &str) -> Self {
        Self { path: vec![Step::Key(key.to_owned())], ..Self::arguments(tool) }
    }

    /// `None` if the schema says nothing about the kind of value here.
    pub(super) fn allowed(&self) -> Option<Allowed> {
        let root = &self.tool.as_ref()?.parameters;
        let mut walk = Walk { root, open: Vec::new(), visits: 0 };
        walk.allowed(root, &self.path).filter(|allowed| !allowed.kinds.is_empty())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Null,
    Boolean,
    Integer,
    /// A number that is no integer.
    Fraction,
    Text,
    List,
    Object,
}

impl Kind {
    pub(super) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::Integer,
            Value::Number(_) => Self::Fraction,
            Value::String(_) => Self::Text,
            Value::Array(_) => Self::List,
            Value::Object(_) => Self::Object,
        }
    }

    fn named(name: &str) -> &'static [Self] {
        match name.to_ascii_lowercase().as_str() {
            "null" => &[Self::Null],
            "boolean" => &[Self::Boolean],
            "integer" => &[Self::Integer],
            "number" => &[Self::Integer, Self::Fraction],
            "string" => &[Self::Text],
            "array" => &[Self::List],
            "object" => &[Self::Object],
            _ => &[],
        }
    }
}

/// What a schema allows at one place.
#[derive(Default)]
pub(super) struct Allowed {
    pub(super) kinds: Vec<Kind>,
    /// The texts that it lists in an `enum` or a `const`.
    pub(super) texts: Vec<String>,
    /// Whether every text fits, with no list, pattern or length to keep to.
    pub(super) takes_any_text: bool,
}

impl Allowed {
    fn of_types(schema: &Value) -> Option<Self> {
        let names = match &schema["type"] {
            Value::Array(names) => names.as_slice(),
            name => std::slice::from_ref(name),
        };
        let kinds: Vec<Kind> = names.iter().filter_map(Value::as_str).flat_map(Kind::named).copied().collect();
        let narrows_texts = ["pattern", "format", "minLength", "maxLength"].iter().any(|key| schema.get(key).is_some());
        let takes_any_text = kinds.contains(&Kind::Text) && !narrows_texts;
        (!kinds.is_empty()).then_some(Self { kinds, texts: Vec::new(), takes_any_text })
    }

    fn of_value(value: &Value) -> Self {
        Self {
            kinds: vec![Kind::of(value)],
            texts: Vec::from_iter(value.as_str().map(str::to_owned)),
            takes_any_text: false,
        }
    }

    fn or(mut self, other: Self) -> Self {
        for kind in other.kinds {
            if !self.kinds.contains(&kind) {
                self.kinds.push(kind);
            }
        }
        self.texts.extend(other.texts);
        self.takes_any_text |= other.takes_any_text;
        self
    }

    fn and(mut self, other: Self) -> Self {
        self.kinds.retain(|kind| other.kinds.contains(kind));
        self.takes_any_text &= other.takes_any_text;
        self.texts.extend(other.texts);
        self
    }
}

/// One search through a schema.
struct Walk<'a> {
    root: &'a Value,
    /// The subschemas that are being looked at. To meet one of them again is to go in a circle.
    open: Vec<Visit>,
    visits: usize,
}

#[derive(PartialEq)]
struct Visit {
    schema: *const Value,
    steps_left: usize,
}

impl Walk<'_> {
    /// What `schema` allows at the end of `path`.
    fn allowed(&mut self, schema: &Value, path: &[Step]) -> Option<Allowed> {
        let visit = Visit { schema, steps_left: path.len() };
        self.visits += 1;
        if !schema.is_object() || self.visits > MOST_VISITS || self.open.len() > DEEPEST || self.open.contains(&visit) {
            return None;
        }
        self.open.push(visit);
        let allowed = self.conditions(schema, path).into_iter().flatten().reduce(Allowed::and);
        self.open.pop();

        // This is how OpenAPI adds null to a type.
        if path.is_empty() && schema["nullable"] == true {
            return allowed.map(|allowed| allowed.or(Allowed::of_value(&Value::Null)));
        }
        allowed
    }

    /// What each keyword of `schema` allows. A value has to meet them all.
    fn conditions(&mut self, schema: &Value, path: &[Step]) -> Vec<Option<Allowed>> {
        let mut conditions = match path.split_first() {
            Some((step, rest)) => vec![self.allowed(member(schema, step), rest)],
            None => vec![
                Allowed::of_types(schema),
                schema.get("const").map(Allowed::of_value),
                list(&schema["enum"]).iter().map(Allowed::of_value).reduce(Allowed::or),
            ],
        };
        let root = self.root;
        if let Some(target) = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)) {
            conditions.push(self.allowed(target, path));
        }
        for part in list(&schema["allOf"]) {
            conditions.push(self.allowed(part, path));
        }
        for keyword in ["anyOf", "oneOf"] {
            let choices = list(&schema[keyword]).iter().filter_map(|choice| self.allowed(choice, path));
            conditions.push(choices.reduce(Allowed::or));
        }
        conditions
    }
}

/// The schema of one value in an object or a list. Older drafts of JSON Schema have a tuple's in `items`.
fn member<'a>(schema: &'a Value, step: &Step) -> &'a Value {
    match step {
        Step::Key(key) => schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]),
        Step::Index(index) => {
            schema["prefixItems"].get(index).or(schema["items"].get(index)).unwrap_or(&schema["items"])
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
