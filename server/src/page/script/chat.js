// One chat, as plain data in the form in which it is stored, and the request that it makes.

/** Raise it when the form changes. A page leaves alone a stored chat whose version it does not know. */
const CHAT_VERSION = 1;

/** A tab saves its reply every second. One that has not been saved for this long has lost its tab. */
const ABANDONED_MILLISECONDS = 10_000;

/** `crypto.randomUUID` would do, but a page from another machine has it only over HTTPS. */
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** `settings` has the fields of the settings form, as typed. An empty one is not sent. */
function newChat(settings = { system: "", temperature: "", top_p: "", max_tokens: "", thinking: "" }) {
  return {
    version: CHAT_VERSION,
    id: newId(),
    savedAt: Date.now(),
    settings: { ...settings },
    /** A message of the user's and then its reply, again and again. Such a pair is an *exchange*. */
    turns: [],
    /** The tokens that the server counted at the end of the last reply, unless the chat has changed since. */
    contextUse: null,
  };
}

function newTurn(role, content = "") {
  return {
    id: newId(),
    role,
    content,
    thought: "",
    /** A key of `ENDINGS`. */
    ending: "finished",
    /** The server's words, if it refused or failed. */
    problem: "",
    /** Those that have written it: more than one if another model continued it. */
    models: [],
    /** The length and speed of the reply, or of its last continuation, in words. */
    speed: "",
    isEdited: false,
    /** Whether it is kept from the model, to make room in the context. */
    isLeftOut: false,
  };
}

/** Whether `value` has each field of `model`, with the same type. */
function hasFieldsOf(model, value) {
  return Object.entries(model).every(([name, example]) => typeof value?.[name] === typeof example);
}

/** The chat in a stored text, or `null` if that is damaged or of another version. */
function parseChat(text) {
  try {
    const chat = JSON.parse(text);
    const emptyChat = newChat();
    const emptyTurn = newTurn("user");
    const isSoundTurn = (turn, index) =>
      hasFieldsOf(emptyTurn, turn) &&
      turn.role === (index % 2 === 0 ? "user" : "assistant") &&
      Object.hasOwn(ENDINGS, turn.ending) &&
      Array.isArray(turn.models);
    const isSound =
      chat.version === CHAT_VERSION &&
      hasFieldsOf(emptyChat, chat) &&
      hasFieldsOf(emptyChat.settings, chat.settings) &&
      chat.turns.length % 2 === 0 &&
      chat.turns.every(isSoundTurn);
    return isSound ? chat : null;
  } catch {
    return null;
  }
}

function titleOf(chat) {
  const opening = chat.turns[0]?.content.trim().slice(0, 80);
  return opening ? opening.replace(/\s+/g, " ") : "New chat";
}

const hasAnswer = turn => turn.content.trim() !== "";

/** How a turn ended. A reply that is stored as being written may have lost its tab without notice, as in a crash. */
function endingOf(chat, turn) {
  if (turn.ending !== "writing" || replies.has(chat.id)) return turn.ending;
  const isAlive = turn === chat.turns.at(-1) && Date.now() - chat.savedAt < ABANDONED_MILLISECONDS;
  return isAlive ? "elsewhere" : "closed";
}

/** Whether this tab or another is writing a reply in the chat. */
function isBusy(chat) {
  return replies.has(chat.id) || chat.turns.some(turn => endingOf(chat, turn) === "elsewhere");
}

/** The messages for the server: the system prompt and every turn that is not left out, however it ended. */
function messagesOf(chat, turns = chat.turns) {
  const messages = chat.settings.system ? [{ role: "system", content: chat.settings.system }] : [];
  for (const { role, content, thought, isLeftOut } of turns) {
    if (!isLeftOut) messages.push(thought ? { role, content, reasoning_content: thought } : { role, content });
  }
  return messages;
}

/** The request's fields that come from the chat's settings. */
function settingsOf({ settings }) {
  const fields = {};
  for (const name of ["temperature", "top_p", "max_tokens"]) {
    if (settings[name] !== "") fields[name] = Number(settings[name]);
  }
  if (settings.thinking) fields.chat_template_kwargs = { enable_thinking: settings.thinking === "on" };
  return fields;
}

/** Whether the model can go on from where a reply was cut off. */
function canContinue(reply) {
  return hasAnswer(reply) || (reply.thought !== "" && server.factsOf(server.answerer)?.has_think_tags === true);
}

/** The request's fields that make the model write the chat's last turn, or go on with it. */
function promptOf(chat) {
  const reply = chat.turns.at(-1);
  if (hasAnswer(reply)) return { messages: messagesOf(chat), continue_final_message: true };

  const messages = messagesOf(chat, chat.turns.slice(0, -1));
  if (!reply.thought) return { messages };
  // The server continues only content, and so an unfinished thought goes there, behind its opening tag.
  messages.push({ role: "assistant", content: `<think>\n${reply.thought}` });
  return { messages, continue_final_message: true };
}
