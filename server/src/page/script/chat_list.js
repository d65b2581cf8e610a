// The list of chats.

function chatRow({ id, title, remark, isOpen }) {
  const opener = button(title, () => openFromList(chats.byId.get(id)), "title");
  opener.ariaCurrent = isOpen;
  const remover = button("×", () => deleteFromList(chats.byId.get(id)), "quiet");
  remover.ariaLabel = remover.title = `Delete the chat “${title}”`;
  return element("li", {}, opener, element("span", { className: "hint" }, remark), remover);
}

/** Without a chat it opens a new one. */
function openFromList(chat) {
  chats.show(chat);
  panes.uncoverConversation();
  composer.focus();
}

function deleteFromList(chat) {
  commands.deleteChat(chat);
  byId("new-chat").focus();
}

function remarkInList(chat) {
  if (chats.unsaved.has(chat.id)) return "not saved";
  return isBusy(chat) ? "writing" : "";
}

function drawChatList() {
  // Chats that are being written are saved all the time, and would keep changing places. They come first, by id.
  const all = chats.newestFirst();
  const busy = all.filter(isBusy).sort((first, second) => first.id.localeCompare(second.id));
  const rows = [...busy, ...all.filter(chat => !busy.includes(chat))].map(chat => ({
    id: chat.id,
    title: titleOf(chat),
    remark: remarkInList(chat),
    isOpen: chat.id === chats.open.id,
  }));
  fill(byId("chat-list"), rows, () => rows.map(chatRow));
  setText(
    document.querySelector("title"),
    chats.open.turns.length > 0 ? `${titleOf(chats.open)} – Hotseat` : "Hotseat",
  );
}

function startChatList() {
  byId("new-chat").onclick = () => openFromList(null);
  drawers.push(drawChatList);
}
