//! Keeping a reply to a form: a JSON schema, a GBNF grammar, or a call of a tool.
//!
//! A [`Form`] needs no model. With a model's [`Vocabulary`] it makes a [`Constraint`], which serves one reply, from inside
//! its [`Sampler`](crate::Sampler).
//!
//! ```no_run
//! use hotseat_runner::constraint::{Constraint, Form, Vocabulary};
//! use hotseat_runner::{Sampler, Sampling};
//!
//! # fn with(tokenizer: &hotseat_checkpoint::Tokenizer) -> hotseat_runner::Result<()> {
//! let vocabulary = Vocabulary::new(tokenizer)?;
//! let form = Form::gbnf(r#"root ::= "yes" | "no""#)?;
//! let mut sampler = Sampler::new(Sampling::default(), 7);
//! sampler.constrain(Constraint::new(&vocabulary, &form)?);
//! # Ok(())
//! # }
//! ```

// Everything becomes one grammar in Lark, the notation that llguidance reads. `turn` writes the thought and what follows
// it, `calls` the calls, and `form` the answer. `compile` hands that to llguidance, and `progress` follows a reply,
// in which `trigger` may have to wait for a call.

mod arguments;
mod calls;
mod compile;
mod form;
mod gbnf;
mod lark;
mod progress;
mod schema;
mod text;
mod trigger;
mod turn;
mod vocabulary;

pub use self::calls::check_tool;
pub use self::form::Form;
pub use self::progress::Constraint;
pub use self::turn::ChatReply;
pub use self::vocabulary::Vocabulary;
use crate::Error;

fn invalid(problem: impl Into<String>) -> Error {
    Error::Constraint(problem.into())
}
