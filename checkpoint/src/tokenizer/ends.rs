//! The tokens that end a turn, known by their text, since many checkpoints declare only one of them.

/// After this token of GLM's comes a tool's result.
const GLM_RESULT: &str = "<|observation|>";

const USUAL: [&str; 9] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    GLM_RESULT,
    "<｜end▁of▁sentence｜>",
];

/// Gemma's. After its calls, Gemma 4 writes the first token of their results and waits for the rest.
pub(super) const GEMMA: [&str; 4] = ["<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"];

/// Those that a vocabulary has. `special_id` finds a special token by its text.
pub(super) fn undeclared(special_id: impl Fn(&str) -> Option<u32>) -> Vec<u32> {
    let mut ends: Vec<u32> = USUAL.into_iter().chain(GEMMA).filter_map(&special_id).collect();
    // GLM has no token that closes a turn: it opens the user's. Other families have that token, and do not end with it.
    if special_id(GLM_RESULT).is_some() {
        ends.extend(special_id("<|user|>"));
    }
    ends
}
