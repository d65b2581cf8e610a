//! From a conversation, as a client sends it, to a prompt.

use serde::Serialize;
use serde_json::{Map, Value};

use super::markers::Markers;
use super::{ChatTemplate, Message, repair, thinking};
use crate::{Error, Result, Tokenizer, media};

/// The template will end a turn that is to be continued, so the prompt is cut at this mark, which follows its text.
const CONTINUES_HERE: &str = "HOTSEAT-REPLY-CONTINUES-HERE";

/// A conversation in the form of OpenAI's API.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chat<'a> {
    /// Its turns.
    pub messages: &'a [Value],
    /// The template's other variables, such as `tools`, `add_generation_prompt` and `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether the prompt ends inside the last turn, which the model is to continue.
    pub continues: bool,
    /// Whether the API's forms are translated even for a template that would print them as they are: arguments that are
    /// JSON text become objects, and `developer` becomes `system` unless the template names that role.
    pub translates: bool,
}

impl<'a> Chat<'a> {
    /// A conversation whose last turn is complete, and which is in the form in which it should reach the template.
    pub fn new(messages: &'a [Value], variables: Map<String, Value>) -> Self {
        Self { messages, variables, continues: false, translates: false }
    }
}

/// What a model reads before its turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// As plain text, in which the template's markers and a user's copies of them look alike.
    pub text: String,
    /// As tokens, with one BOS if the model wants it.
    pub ids: Vec<u32>,
}

/// All the variables of one rendering.
#[derive(Clone, Serialize)]
pub(super) struct Draft {
    #[serde(flatten)]
    pub(super) variables: Map<String, Value>,
    pub(super) messages: Vec<Value>,
}

/// A conversation that the template takes, and what is left to do to the template's output.
struct Prepared {
    draft: Draft,
    continues: bool,
    /// Whether the prompt is to end where a new turn of the assistant's starts.
    opens_turn: bool,
    is_thinking_off: bool,
}

/// If Gemma 4 said something beside its last calls, its template closes that turn after their results, and opens none.
fn reopen_gemma_turn(prompt: &mut String) {
    if prompt.ends_with("<turn|>\n") {
        prompt.push_str("<|turn>model\n");
    }
}

impl ChatTemplate {
    /// The tokens that ask for the assistant's next turn, as [`encode_chat`](Self::encode_chat) makes them.
    pub fn encode(
        &self,
        messages: &[Message],
        variables: &Map<String, Value>,
        tokenizer: &Tokenizer,
    ) -> Result<Vec<u32>> {
        let messages: Vec<Value> = messages.iter().map(|message| serde_json::json!(message)).collect();
        let mut chat = Chat::new(&messages, variables.clone());
        chat.variables.insert("add_generation_prompt".into(), true.into());
        Ok(self.encode_chat(&chat, tokenizer, usize::MAX)?.ids)
    }

    /// The prompt as text. Unlike [`render`](Self::render), it repairs a conversation that the template would refuse or
    /// leave a part of out, and it switches thinking in the way that this template has for that. An image,
    /// audio or a video is refused with [`Error::NotText`].
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        media::refuse_in_messages(chat.messages)?;
        self.chosen_by(chat.variables.get("tools"))?.own_text_of(chat)
    }

    /// The prompt as this very template writes it, whether or not the model has another for tools.
    pub(super) fn own_text_of(&self, chat: &Chat) -> Result<String> {
        self.text_of(&self.prepare(chat)?)
    }

    /// The prompt of [`render_chat`](Self::render_chat) as tokens. Only the template's own markers become control
    /// tokens. A prompt of more than `most_tokens` is refused with [`Error::TooLong`], at a cost that does not grow
    /// with the excess.
    pub fn encode_chat(&self, chat: &Chat, tokenizer: &Tokenizer, most_tokens: usize) -> Result<ChatPrompt> {
        media::refuse_in_messages(chat.messages)?;
        self.chosen_by(chat.variables.get("tools"))?.prompt_of(chat, tokenizer, most_tokens)
    }

    fn prompt_of(&self, chat: &Chat, tokenizer: &Tokenizer, most_tokens: usize) -> Result<ChatPrompt> {
        self.check_size(chat, tokenizer, most_tokens)?;
        let mut prepared = self.prepare(chat)?;
        let text = self.text_of(&prepared)?;
        // A marker that stays text takes more tokens than one that does not, so this refuses nothing that fits.
        let ids = tokenizer.encode_prompt_within(&text, most_tokens)?;

        let markers = Markers::new(&self.source, tokenizer, &text)?;
        if !markers.break_in(&mut prepared.draft) {
            return Ok(ChatPrompt { text, ids });
        }
        let broken = markers.with_breakers_unescaped(self.text_of(&prepared)?);
        if markers.are_the_same_in(&text, &broken) {
            return Ok(ChatPrompt { text, ids });
        }
        // A large prompt's ids and its conversation take several times its size.
        drop(ids);
        drop(prepared);
        let ids = tokenizer.encode_broken_prompt(&broken, Some(markers.breaker), most_tokens)?;
        Ok(ChatPrompt { text, ids })
    }

    fn prepare(&self, chat: &Chat) -> Result<Prepared> {
        let mut draft = Draft { variables: chat.variables.clone(), messages: chat.messages.to_vec() };
        if !draft.messages.iter().all(Value::is_object) {
            return Err(Error::Template("each message must be an object with a role".into()));
        }
        draft.variables.shift_remove("messages");
        let is_thinking_off = self.switch_thinking(&mut draft.variables);
        let asks_for_turn = draft.variables.get("add_generation_prompt") == Some(&Value::Bool(true));
        if chat.continues
            && let Some(last) = draft.messages.last_mut()
            && let Some(Value::String(begun)) = last.get_mut("content")
        {
            begun.push_str(CONTINUES_HERE);
        }
        Ok(Prepared {
            draft: repair::repaired(self, draft, chat.translates)?,
            continues: chat.continues,
            opens_turn: asks_for_turn && !chat.continues,
            is_thinking_off,
        })
    }

    /// Gemma 3's template says only that roles must alternate, if it is given a tool's result.
    fn refusal_of(&self, draft: &Draft, error: minijinja::Error) -> Error {
        let has_result = draft.messages.iter().any(|message| message["role"] == "tool");
        if has_result && !self.source.contains("tool") {
            return Error::Template(format!("it has no place for tools or their results; leave them out ({error})"));
        }
        super::failure(error)
    }

    fn text_of(&self, prepared: &Prepared) -> Result<String> {
        let mut text = self.run(&prepared.draft).map_err(|error| self.refusal_of(&prepared.draft, error))?;
        if prepared.continues {
            let left_out = || Error::Template("it leaves out the last message, so that cannot be continued".into());
            text.truncate(text.rfind(CONTINUES_HERE).ok_or_else(left_out)?);
        }
        if prepared.opens_turn {
            reopen_gemma_turn(&mut text);
        }
        if prepared.opens_turn && prepared.is_thinking_off {
            thinking::close_open_thought(&mut text);
        }
        Ok(text)
    }
}
