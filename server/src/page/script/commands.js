// What the user can do to a chat. Whatever removes text can be undone, until the next change.

/** The id of the chat for which an undo was last offered. */
let undoableChatId = null;

/** Call it before a change. `loss` says what the change removes, if it does. */
function beginChange(chat, loss) {
  notices.dismiss("undo");
  if (loss) offerUndo(structuredClone(chat), loss);
  chat.contextUse = null;
}

function offerUndo(earlier, loss) {
  const undo = () => {
    notices.dismiss("undo");
    replies.get(earlier.id)?.discard();
    chats.save(earlier);
    chats.show(earlier);
  };
  undoableChatId = earlier.id;
  notices.show("undo", loss, { Undo: undo });
}

/** Puts a new reply in place of the turns from `index` on. */
function replyAt(chat, index) {
  chat.turns.splice(index, Infinity, newTurn("assistant"));
  // The message that is to be answered must be sent.
  chat.turns[index - 1].isLeftOut = false;
  Reply.start(chat);
  transcript.goToEnd();
}

/** What is lost when the reply at `index` is written again, or `null`. */
function lossFrom(chat, index) {
  const later = chat.turns.length - index - 1;
  if (later > 0) return `The reply and ${plural(later, "later turn")} have been replaced.`;
  const { content, thought } = chat.turns[index];
  return content || thought ? "The reply has been replaced." : null;
}

/** Whether the command of this name, used on `turn`, makes the model write. */
function startsReply(command, turn) {
  return command === "edit" ? turn.role === "user" : ["retry", "resume", "makeRoom"].includes(command);
}

/** Each takes the chat, and most take the index of a turn. */
const commands = {
  send(chat, text) {
    beginChange(chat, null);
    chat.turns.push(newTurn("user", text));
    replyAt(chat, chat.turns.length);
  },

  retry(chat, index) {
    beginChange(chat, lossFrom(chat, index));
    replyAt(chat, index);
  },

  /** Goes on with the last reply, or starts it again if there is nothing to go on from. */
  resume(chat, index) {
    if (!canContinue(chat.turns[index])) return this.retry(chat, index);
    beginChange(chat, null);
    Reply.start(chat);
    transcript.goToEnd();
  },

  /** An edited message is answered anew. An edited reply only changes what the model is sent from now on. */
  edit(chat, index, text) {
    const turn = chat.turns[index];
    if (turn.role === "user") {
      beginChange(chat, lossFrom(chat, index + 1) ?? "The message has been edited.");
      turn.content = text;
      replyAt(chat, index + 1);
    } else {
      beginChange(chat, "The reply has been edited.");
      Object.assign(turn, { content: text, isEdited: true });
      chats.save(chat);
    }
  },

  /** A message goes together with its reply, since many chat templates insist that the roles alternate. */
  deleteExchange(chat, index) {
    beginChange(chat, "A message and its reply have been deleted.");
    chat.turns.splice(index - (index % 2), 2);
    chats.save(chat);
  },

  /** Keeps the oldest exchanges from the model, until about half of the text is left, and then resumes. */
  makeRoom(chat, index) {
    const sizeOf = turns => turns.reduce((size, turn) => size + turn.content.length, 0);
    let sizeToFree = sizeOf(chat.turns.filter(turn => !turn.isLeftOut)) / 2;
    for (let start = 0; start < index - 1 && sizeToFree > 0; start += 2) {
      const exchange = chat.turns.slice(start, start + 2).filter(turn => !turn.isLeftOut);
      sizeToFree -= sizeOf(exchange);
      for (const turn of exchange) turn.isLeftOut = true;
    }
    this.resume(chat, index);
  },

  sendAgain(chat, index) {
    beginChange(chat, null);
    for (const turn of chat.turns.slice(index - 1, index + 1)) turn.isLeftOut = false;
    chats.save(chat);
  },

  changeSettings(chat, settings) {
    beginChange(chat, null);
    chat.settings = settings;
    chats.save(chat);
  },

  newChat() {
    chats.show(null);
  },

  deleteChat(chat) {
    replies.get(chat.id)?.interrupt("stopped");
    beginChange(chat, `The chat “${titleOf(chat)}” has been deleted.`);
    chats.remove(chat);
  },
};
