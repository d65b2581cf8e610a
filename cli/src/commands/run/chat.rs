//! A conversation, turn after turn.

use std::io::{self, IsTerminal};

use anyhow::Result;
use hotseat_runner::Engine;
use serde_json::{Value, json};

use super::input::Input;
use crate::console::note;
use crate::prompts::Refused;
use crate::session;
use crate::speaker::{Shown, Speaker, is_overflow, is_refusal};

pub(super) struct Chat<'a> {
    engine: &'a mut Engine,
    speaker: &'a mut Speaker,
    input: Input,
    messages: Vec<Value>,
    is_single_turn: bool,
    /// Whether a person is typing. One can carry on after Ctrl-C, and has seen each refusal, of which a script is told
    /// by the exit status.
    is_attended: bool,
    refused: Refused,
}

impl<'a> Chat<'a> {
    pub(super) fn new(engine: &'a mut Engine, speaker: &'a mut Speaker, is_single_turn: bool) -> Result<Self> {
        let is_attended = io::stdin().is_terminal() && !is_single_turn;
        let input = Input::open()?;
        Ok(Self {
            engine,
            speaker,
            input,
            messages: Vec::new(),
            is_single_turn,
            is_attended,
            refused: Refused::default(),
        })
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
            let Some(text) = self.input.next_message()? else {
                return if self.is_attended { Ok(()) } else { self.refused.check() };
            };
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
        self.refused.total += 1;
        self.messages.push(user_message(&text));
        let mut shown = Shown::default();
        let mut outcome = self.reply_into(&mut shown);
        if outcome.as_ref().is_err_and(is_overflow) && self.is_history_in_the_way() {
            let context = self.engine.plan().context();
            note!(
                "The conversation has filled the context of {context} tokens, so it starts afresh with this message."
            );
            note!("Raise -c to keep more of it.");
            self.messages = vec![user_message(&text)];
            outcome = self.reply_into(&mut shown);
        }
        match outcome {
            Ok(()) => {}
            Err(error) if is_refusal(&error) && !self.is_single_turn => {
                self.refused.count += 1;
                self.take_back(&format!("error: {error:#}"));
                return Ok(());
            }
            Err(error) if !self.is_attended || !session::is_interrupt(&error) => return Err(error),
            Err(_) if shown.is_empty() => {
                self.take_back("\n[Stopped before the reply]");
                return Ok(());
            }
            Err(_) => note!("[Stopped]"),
        }
        self.messages.push(shown.into_message());
        Ok(())
    }

    fn reply_into(&mut self, shown: &mut Shown) -> Result<()> {
        self.speaker.reply_into(self.engine, &self.messages, &mut io::stdout(), shown)
    }

    /// Whether the last message would fit by itself, and the turns before it leave less than a quarter of the context.
    /// With more room than that the message is to blame, and a shorter one can go on with the conversation.
    fn is_history_in_the_way(&self) -> bool {
        let context = self.engine.plan().context();
        let Some((last, history)) = self.messages.split_last() else { return false };
        let with_least_message = [history, &[user_message(".")]].concat();
        !history.is_empty()
            && self.speaker.fits(&[last], context)
            && !self.speaker.fits(&with_least_message, context - context / 4)
    }

    /// Drops the user's last turn, which has no reply. Many templates refuse two turns of the user's in a row.
    fn take_back(&mut self, cause: &str) {
        self.messages.pop();
        note!("{cause}\nThat message is not part of the conversation.");
    }
}

fn user_message(text: &str) -> Value {
    json!({"role": "user", "content": text})
}
