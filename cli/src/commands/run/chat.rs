//! A conversation, turn after turn.

use std::io::{self, IsTerminal};

use anyhow::Result;
use hotseat_runner::Engine;
use serde_json::{Value, json};

use super::input::Input;
use crate::console::note;
use crate::session;
use crate::speaker::{Shown, Speaker};

pub(super) struct Chat<'a> {
    engine: &'a mut Engine,
    speaker: &'a mut Speaker,
    input: Input,
    messages: Vec<Value>,
    is_single_turn: bool,
    /// Whether a person can carry on after a turn that was stopped or refused. A script is told by the exit status.
    is_attended: bool,
}

impl<'a> Chat<'a> {
    pub(super) fn new(engine: &'a mut Engine, speaker: &'a mut Speaker, is_single_turn: bool) -> Result<Self> {
        let is_attended = io::stdin().is_terminal() && !is_single_turn;
        Ok(Self { engine, speaker, input: Input::open()?, messages: Vec::new(), is_single_turn, is_attended })
    }

    /// Replies to `first_message`, if there is one, and then to each message of the input.
    pub(super) fn run(mut self, first_message: Option<String>) -> Result<()> {
        if let Some(text) = first_message {
            self.exchange(text)?;
        }
        loop {
            // A Ctrl-C may also come too late to stop its reply.
            if self.is_attended {
                session::forget_ctrl_c();
            }
            let Some(text) = self.input.next_message()? else { return Ok(()) };
            if text.trim().is_empty() {
                continue;
            }
            self.exchange(text)?;
            if self.is_single_turn {
                return Ok(());
            }
        }
    }

    /// Prints the reply to a user's turn, and adds both to the conversation.
    fn exchange(&mut self, text: String) -> Result<()> {
        self.messages.push(json!({"role": "user", "content": text}));
        let mut shown = Shown::default();
        match self.speaker.reply_into(self.engine, &self.messages, &mut io::stdout(), &mut shown) {
            Ok(()) => {}
            Err(error) if !self.is_attended => return Err(error),
            Err(error) if session::is_interrupt(&error) && !shown.is_empty() => note!("[Stopped]"),
            Err(error) if session::is_interrupt(&error) => {
                self.take_back("\n[Stopped before the reply]");
                return Ok(());
            }
            Err(error) if is_refusal(&error) => {
                self.take_back(&format!("error: {error:#}"));
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        self.messages.push(shown.into_message());
        Ok(())
    }

    /// Drops the user's last turn, which has no reply. Many templates refuse two turns of the user's in a row.
    fn take_back(&mut self, cause: &str) {
        self.messages.pop();
        note!("{cause}\nThat message is not part of the conversation.");
    }
}

/// Whether the template or the context cannot take a message, while the engine is as good as before.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.is::<hotseat_checkpoint::Error>()
        || matches!(error.downcast_ref(), Some(hotseat_runner::Error::ContextFull { .. }))
}
