// The open chat on the screen. It follows a growing reply only while the reader is at the end and selects nothing.

const transcript = {
  scroller: byId("scroller"),
  /** For each turn's id, its view. */
  views: new Map(),
  shownChatId: null,
  isFollowing: true,
  lastScrollTop: 0,

  get isAtEnd() {
    const SLACK_PIXELS = 8;
    const { scrollHeight, scrollTop, clientHeight } = this.scroller;
    return scrollHeight - scrollTop - clientHeight <= SLACK_PIXELS;
  },

  goToEnd() {
    this.isFollowing = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
    this.lastScrollTop = this.scroller.scrollTop;
  },

  noticeScroll() {
    // Not being at the end is not enough to stop following: the reply may have grown since the last scroll.
    if (this.isAtEnd) this.isFollowing = true;
    else if (this.scroller.scrollTop < this.lastScrollTop) this.isFollowing = false;
    this.lastScrollTop = this.scroller.scrollTop;
    byId("to-end").hidden = this.isFollowing || this.isAtEnd;
  },

  noticeGrowth() {
    if (hasSelectionIn(this.scroller)) this.isFollowing = false;
    if (this.isFollowing) this.goToEnd();
    byId("to-end").hidden = this.isAtEnd;
  },

  draw() {
    const chat = chats.open;
    if (chat.id !== this.shownChatId) this.isFollowing = true;
    this.shownChatId = chat.id;
    byId("welcome").hidden = chat.turns.length > 0;
    byId("system-prompt").hidden = chat.settings.system === "";
    setText(byId("system-text"), chat.settings.system);

    this.dropViewsNotIn(chat);
    const list = byId("turns");
    const isLocked = isBusy(chat);
    for (const [index, turn] of chat.turns.entries()) {
      if (!this.views.has(turn.id)) this.views.set(turn.id, new TurnView());
      const view = this.views.get(turn.id);
      if (list.children[index] !== view.element) list.insertBefore(view.element, list.children[index] ?? null);
      view.draw(chat, index, isLocked);
    }
    if (!isLocked) notices.dismiss("busy");
    dismissPastObstacles();
    renderNext([...this.views.values()].map(view => view.markdown));
  },

  dropViewsNotIn(chat) {
    const ids = new Set(chat.turns.map(turn => turn.id));
    for (const [id, view] of this.views) {
      if (ids.has(id)) continue;
      view.element.remove();
      this.views.delete(id);
    }
  },

  start() {
    this.scroller.onscroll = () => this.noticeScroll();
    // Whoever unfolds a thought or opens an editor wants to stay there.
    this.scroller.addEventListener(
      "click",
      event => {
        if (event.target.closest("summary, footer")) this.isFollowing = false;
      },
      { capture: true },
    );
    byId("to-end").onclick = () => {
      getSelection().removeAllRanges();
      this.goToEnd();
      composer.focus();
    };
    const observer = new ResizeObserver(() => this.noticeGrowth());
    observer.observe(this.scroller);
    observer.observe(byId("conversation"));
    // A rendering may be waiting for a selection to go.
    document.addEventListener("selectionchange", redraw);
    drawers.push(() => this.draw());
  },
};
