// All the chats, kept in the browser's local storage. Each has a key of its own, so that two tabs which work on
// different chats never overwrite each other, and one damaged chat spoils no other.

const CHAT_KEY_PREFIX = `${KEY_PREFIX}chat:`;

const chats = {
  byId: new Map(),
  /** The one on the screen. It is not in `byId` until it has been saved. */
  open: newChat(),
  /** The ids of those whose latest changes the browser has refused to store. */
  unsaved: new Set(),

  newestFirst() {
    return [...this.byId.values()].sort((first, second) => second.savedAt - first.savedAt);
  },

  /** Opens a chat, or else a new one. The address names the chat, so that a reload comes back to it. */
  show(chat) {
    this.open = chat ?? newChat(this.open.settings);
    history.replaceState(null, "", chat ? `#${chat.id}` : location.pathname);
    redraw();
  },

  save(chat) {
    chat.savedAt = Date.now();
    const isNew = !this.byId.has(chat.id);
    this.byId.set(chat.id, chat);
    if (isNew && chat === this.open) this.show(chat);
    try {
      localStorage.setItem(CHAT_KEY_PREFIX + chat.id, JSON.stringify(chat));
      this.markSaved(chat.id);
    } catch {
      this.markUnsaved(chat.id);
    }
    redraw();
  },

  markSaved(id) {
    this.unsaved.delete(id);
    if (this.unsaved.size === 0) notices.dismiss("unsaved");
  },

  markUnsaved(id) {
    if (this.unsaved.has(id)) return;
    this.unsaved.add(id);
    const text =
      "A chat is not saved, since the browser's storage is full or switched off. " +
      "Its latest changes will be lost with this tab, unless you delete other chats or download it.";
    notices.show("unsaved", text, { Download: () => this.unsaved.forEach(id => downloadChat(this.byId.get(id))) });
  },

  remove(chat) {
    this.forget(chat.id);
    try {
      localStorage.removeItem(CHAT_KEY_PREFIX + chat.id);
    } catch {
      // Storage is switched off, so the chat was never in it.
    }
    // There may be room now.
    for (const id of this.unsaved) this.save(this.byId.get(id));
  },

  forget(id) {
    replies.get(id)?.discard();
    this.byId.delete(id);
    this.markSaved(id);
    if (this.open.id === id) this.show(null);
    redraw();
  },

  /** Takes in what another tab has stored for a chat: its text, or `null` if that tab has deleted it. */
  adopt(id, text) {
    if (id === undoableChatId) notices.dismiss("undo");
    if (replies.has(id) || this.unsaved.has(id)) this.keepAsCopy(this.byId.get(id));
    if (text === null) {
      if (this.open.id === id) notices.show("tabs", "Another tab has deleted the chat that was open here.");
      this.forget(id);
      return;
    }
    const chat = parseChat(text);
    if (chat?.id !== id) return;
    this.byId.set(id, chat);
    if (this.open.id === id) this.show(chat);
    redraw();
  },

  /** Gives a chat a new id, so that neither this tab's changes nor another's are lost. */
  keepAsCopy(chat) {
    const oldId = chat.id;
    chat.id = newId();
    this.byId.delete(oldId);
    this.markSaved(oldId);
    if (replies.has(oldId)) replies.set(chat.id, replies.get(oldId));
    replies.delete(oldId);
    this.save(chat);
    notices.show("tabs", "Another tab changed a chat at the same time as this one. This tab goes on in a copy of it.");
  },

  load() {
    const unreadable = {};
    for (const [key, text] of storedChatEntries()) {
      const chat = parseChat(text);
      if (chat && key === CHAT_KEY_PREFIX + chat.id) this.byId.set(chat.id, chat);
      else unreadable[key] = text;
    }
    if (Object.keys(unreadable).length > 0) reportUnreadable(unreadable);
    this.open = newChat(this.newestFirst()[0]?.settings);
    this.showAddressed();
  },

  showAddressed() {
    this.show(this.byId.get(location.hash.slice(1)));
  },
};

function storedChatEntries() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(CHAT_KEY_PREFIX));
  } catch {
    // Storage is switched off. The first attempt to save says so.
    return [];
  }
}

/** `textsByKey` stay in storage until the user deletes them, since another version of the page may read them. */
function reportUnreadable(textsByKey) {
  const keys = Object.keys(textsByKey);
  const text = `${plural(keys.length, "stored chat")} cannot be read: damaged, or from another version of Hotseat.`;
  notices.show("unreadable", text, {
    Download: () => download("unreadable-chats.json", JSON.stringify(textsByKey, null, 2)),
    Delete: () => {
      for (const key of keys) localStorage.removeItem(key);
      notices.dismiss("unreadable");
    },
  });
}

function downloadChat(chat) {
  download(`chat-${chat.id}.json`, JSON.stringify(chat, null, 2));
}

function startChats() {
  chats.load();
  addEventListener("hashchange", () => chats.showAddressed());
  addEventListener("storage", ({ key, newValue }) => {
    if (key?.startsWith(CHAT_KEY_PREFIX)) chats.adopt(key.slice(CHAT_KEY_PREFIX.length), newValue);
  });
  // A page that comes back from the browser's history has missed what other tabs did meanwhile.
  addEventListener("pageshow", event => {
    if (event.persisted && chats.unsaved.size === 0) location.reload();
  });
}
