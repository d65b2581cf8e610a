// The ways in which a reply can end, the words for each, and the ways on from there.

/** An ending without words needs no remark. */
const ENDINGS = {
  writing: "",
  finished: "",
  empty: "The model ended its turn without an answer.",
  elsewhere: "Another tab is writing this reply.",
  stopped: "Stopped by you.",
  limit: "Cut off at the limit on a reply's tokens.",
  context: "Cut off, since the context is full.",
  full: "The conversation does not fit in the model's context.",
  broken: "Cut off, since the connection to the server broke.",
  unreached: "Nothing came, since the connection to the server failed.",
  closed: "Cut off, since the page was closed or reloaded.",
  failed: "Failed.",
};

const isForLackOfRoom = ending => ending === "context" || ending === "full";

function describeEnding(ending, turn) {
  return turn.problem ? `${ENDINGS[ending]} The server said: ${turn.problem}` : ENDINGS[ending];
}

/** What the model gets of an earlier reply that did not finish. */
function describeFate(turn) {
  if (hasAnswer(turn)) return "It is sent to the model as it stands.";
  if (!turn.thought) return "It is sent to the model as an empty reply.";
  return "It has only a thought, which most chat templates drop. The model then gets an empty reply.";
}

/**
 * What to say under the reply at `index`: `text`, and in `ways` the name of a command for each label of a button.
 * Only the last reply has ways on.
 */
function remarkOn(chat, index) {
  const turn = chat.turns[index];
  const ending = endingOf(chat, turn);
  const text = describeEnding(ending, turn);
  if (!text || ending === "elsewhere" || turn.isLeftOut) return { text, ways: {} };
  if (index < chat.turns.length - 1) return { text: `${text} ${describeFate(turn)}`, ways: {} };

  const resumption = canContinue(turn) ? "Continue" : "Try again";
  if (ending === "empty") return { text, ways: { "Try again": "retry" } };
  if (!isForLackOfRoom(ending)) return { text, ways: { [resumption]: "resume" } };

  const hasEarlierTurns = chat.turns.slice(0, index - 1).some(earlier => !earlier.isLeftOut);
  if (hasEarlierTurns)
    return { text, ways: { "Leave out the oldest turns and go on": "makeRoom", "New chat": "newChat" } };
  const advice =
    "There are no earlier turns to leave out. Shorten the message, or restart the server with a larger -c.";
  return { text: `${text}\n${advice}`, ways: { [resumption]: "resume", "New chat": "newChat" } };
}
