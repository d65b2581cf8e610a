//! What an answer has to look like.

use std::sync::Arc;

use serde_json::{Value, json};

use super::compile;
use super::gbnf::Grammar;
use super::lark::Lark;
use super::schema::Schema;
use crate::Result;

/// A JSON schema or a grammar that has been checked. It suits any model, and is cheap to clone.
#[derive(Clone, Debug)]
pub struct Form(Arc<Kind>);

#[derive(Debug)]
enum Kind {
    Schema(Schema),
    Grammar(Grammar),
}

impl Form {
    /// JSON that fits a schema. One that is invalid or too large, that no value fits, or that has a keyword which cannot
    /// be enforced, is refused with [`Error::Constraint`](crate::Error::Constraint).
    ///
    /// The empty schema asks for any object, as it does of llama.cpp.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        let any_object = json!({"type": "object"});
        let schema = if *schema == json!({}) { &any_object } else { schema };
        compile::in_own_thread(|| Self::checked(Kind::Schema(Schema::read(schema)?)))
    }

    /// Text that the rule `root` of a grammar in llama.cpp's notation, GBNF, matches. A grammar that is invalid or too
    /// large, or that no text fits, is refused with [`Error::Constraint`](crate::Error::Constraint).
    pub fn gbnf(source: &str) -> Result<Self> {
        compile::in_own_thread(|| Self::checked(Kind::Grammar(Grammar::read(source)?)))
    }

    fn checked(kind: Kind) -> Result<Self> {
        let form = Self(Arc::new(kind));
        let mut lark = Lark::new(None);
        let start = form.write(&mut lark)?;
        compile::check(lark.finish(&start))?;
        Ok(form)
    }

    /// Adds the form to a grammar, and returns the expression that matches it.
    pub(super) fn write(&self, lark: &mut Lark) -> Result<String> {
        match &*self.0 {
            Kind::Schema(schema) => schema.write_json(schema.root(), lark),
            Kind::Grammar(grammar) => grammar.write(lark),
        }
    }

    /// Whether the parser, and not just the lexer, has work for each character.
    pub(super) fn has_slow_masks(&self) -> bool {
        matches!(&*self.0, Kind::Grammar(grammar) if !grammar.is_one_terminal())
    }
}
