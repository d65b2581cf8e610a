//! What comes before a call's arguments, in each family's form. This is where a call is told from a mention of a marker.
//!
//! ```text
//! <tool_call>{"name": …                                  Qwen2, Qwen3; a list of such for Granite
//! <|tool_call|>[{"name": …                               Granite
//! [TOOL_CALLS][{"name": …                                Mistral
//! <|python_tag|>{"name": …                               Llama 3, also without the marker
//! <tool_call><function=rain><parameter=…                 Qwen3.5, Qwen3-Coder
//! <function=rain>{…                                      Llama 3
//! <tool_call>rain<arg_key>…                              GLM
//! <|tool_call>call:rain{…                                Gemma 4
//! [TOOL_CALLS]rain[CALL_ID]a1[ARGS]{…                    Mistral's newer form, mostly without the id
//! <｜tool▁call▁begin｜>rain<｜tool▁sep｜>{…                 DeepSeek
//! <｜tool▁call▁begin｜>function<｜tool▁sep｜>rain ```json{…  DeepSeek before V3.1
//! ```

use std::sync::Arc;

use super::envelope;
use super::json::is_end_of_call;
use super::markers::{DEEPSEEK_SEPARATOR, FENCE, FUNCTION_START, MISTRAL_ARGUMENTS, MISTRAL_ID, STARTS};
use super::schema::{Place, Tool};
use super::tags::{self, Tags};
use crate::reply::gemma;
use crate::reply::input::{Ahead, Known};

/// No form has more opening markers in a row, even if the model repeats one.
const MOST_STARTS: usize = 3;

/// How a call goes on after its head.
pub(super) enum Form {
    /// With the members of a JSON object that has the name and the arguments.
    Envelope,
    /// With the arguments as one object.
    Object(Arc<Tool>),
    /// With arguments between these tags, or with none.
    Tagged(Arc<Tool>, &'static Tags),
}

/// Passes the head of a call that starts with a marker.
pub(super) fn marked(ahead: &mut Ahead, tools: &[Arc<Tool>]) -> Known<Option<Form>> {
    for _ in 0..MOST_STARTS {
        if ahead.skip_after_space(&[FUNCTION_START])? {
            return function(ahead, tools);
        }
        ahead.skip_after_space(&STARTS)?;
    }
    skip_fence(ahead)?;
    ahead.space()?;
    if ahead.sees_any(&["{", "["])? {
        return json(ahead);
    }
    ahead.skip_any(&[gemma::BEFORE_NAME, "function<｜tool▁sep｜>"])?;
    match name(ahead, tools)? {
        Some(tool) => after_name(ahead, tool),
        None => Ok(None),
    }
}

/// Passes the head of a call that lacks its opening marker, and starts with the name. What follows has to leave no doubt.
pub(super) fn unmarked(ahead: &mut Ahead, tools: &[Arc<Tool>]) -> Known<Option<Form>> {
    let is_gemma_s = ahead.skip(gemma::BEFORE_NAME)?;
    let Some(tool) = name(ahead, tools)? else { return Ok(None) };
    let signs: &[&str] = if is_gemma_s { &["{"] } else { &[tags::GLM.key_start, MISTRAL_ARGUMENTS, MISTRAL_ID] };
    if !{ *ahead }.skip_after_space(signs)? {
        return Ok(None);
    }
    after_name(ahead, tool)
}

/// Passes the opening of a JSON object that may be a call, or of a list of such.
pub(super) fn json(ahead: &mut Ahead) -> Known<Option<Form>> {
    ahead.skip("[")?;
    let is_envelope = ahead.skip_after_space(&["{"])? && envelope::may_start(*ahead)?;
    Ok(is_envelope.then_some(Form::Envelope))
}

fn name(ahead: &mut Ahead, tools: &[Arc<Tool>]) -> Known<Option<Arc<Tool>>> {
    for tool in tools {
        if ahead.skip(&tool.name)? {
            return Ok(Some(Arc::clone(tool)));
        }
    }
    Ok(None)
}

/// What follows `<function=`.
fn function(ahead: &mut Ahead, tools: &[Arc<Tool>]) -> Known<Option<Form>> {
    let name = ahead.take_while(|character| !"<>\n".contains(character))?;
    let Some(tool) = Tool::find(tools, name.trim().trim_matches('"')) else { return Ok(None) };
    ahead.skip(">")?;
    ahead.space()?;
    if ahead.sees("{")? {
        return Ok(Some(Form::Object(tool)));
    }
    let is_call = ahead.sees(tags::QWEN.key_start)? || is_end_of_call(*ahead)?;
    Ok(is_call.then_some(Form::Tagged(tool, &tags::QWEN)))
}

fn after_name(ahead: &mut Ahead, tool: Arc<Tool>) -> Known<Option<Form>> {
    if ahead.skip_after_space(&[MISTRAL_ID])? {
        ahead.take_while(|character| !"[{".contains(character))?;
    }
    let is_separated = ahead.skip_after_space(&[MISTRAL_ARGUMENTS, DEEPSEEK_SEPARATOR])?;
    skip_fence(ahead)?;
    ahead.space()?;
    if ahead.sees("{")? {
        return Ok(Some(Form::Object(tool)));
    }
    let has_no_arguments = is_end_of_call(*ahead)? || (is_separated && ahead.sees_any(&STARTS)?);
    let is_call = has_no_arguments || ahead.sees(tags::GLM.key_start)? || sees_untagged_key(*ahead, &tool)?;
    Ok(is_call.then_some(Form::Tagged(tool, &tags::GLM)))
}

/// A key that lacks its opening tag has to be one of the tool's, or it might be the rest of another tool's name.
fn sees_untagged_key(mut ahead: Ahead, tool: &Arc<Tool>) -> Known<bool> {
    let key = tags::GLM.key(&mut ahead)?;
    Ok(key.is_some_and(|key| Place::argument(tool, &key).allowed().is_some()))
}

/// Passes the start of a block of code, if it is one of JSON.
fn skip_fence(ahead: &mut Ahead) -> Known<()> {
    let mut after = *ahead;
    if after.skip_after_space(&[FENCE])? && after.skip("json")? {
        *ahead = after;
    }
    Ok(())
}
