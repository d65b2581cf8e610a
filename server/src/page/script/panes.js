// The panes beside the conversation: the list of chats and the cache. On a narrow screen one covers it instead.

const panes = {
  /** layout.css has the same width. */
  narrow: matchMedia("(max-width: 52rem)"),
  /** For each pane, the screens on which it is open at first. */
  roomFor: { chats: matchMedia("(min-width: 68rem)"), cache: matchMedia("(min-width: 52.01rem)") },

  isOpen(name) {
    return !byId(name).hidden;
  },

  set(name, isOpen) {
    byId(name).hidden = !isOpen;
    byId(`toggle-${name}`).ariaExpanded = isOpen;
  },

  toggle(name) {
    const opens = !this.isOpen(name);
    this.uncoverConversation();
    this.set(name, opens);
    if (!this.narrow.matches) tabMemory.set(`pane-${name}`, opens ? "open" : "closed");
    cachePanel.poll();
  },

  uncoverConversation() {
    if (!this.narrow.matches) return;
    for (const name of Object.keys(this.roomFor)) this.set(name, false);
  },

  arrange() {
    for (const [name, room] of Object.entries(this.roomFor)) {
      const wish = tabMemory.get(`pane-${name}`);
      this.set(name, wish ? wish === "open" : room.matches);
    }
    this.uncoverConversation();
  },

  start() {
    this.arrange();
    for (const [name, room] of Object.entries(this.roomFor)) {
      room.onchange = () => this.arrange();
      byId(`toggle-${name}`).onclick = () => this.toggle(name);
    }
    addEventListener("keydown", event => {
      if (event.key === "Escape") this.uncoverConversation();
    });
  },
};
