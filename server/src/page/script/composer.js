// The box in which a message is written. Stopping has a button of its own, so that Enter can never stop a reply.

const composer = {
  field: byId("message"),

  focus() {
    // On a touch screen the focus would bring up a keyboard over the conversation.
    if (!matchMedia("(pointer: coarse)").matches) this.field.focus();
  },

  send() {
    const text = this.field.value;
    if (text.trim() === "") return;
    if (isBusy(chats.open)) {
      notices.show("busy", "A reply is still being written. Your message stays in the box until you send it again.");
      return;
    }
    if (!admitReply()) return;
    this.field.value = "";
    this.noticeInput();
    commands.send(chats.open, text);
    this.focus();
  },

  noticeInput() {
    tabMemory.set("draft", this.field.value);
    fitToText(this.field);
  },

  draw() {
    const chat = chats.open;
    byId("stop").hidden = !replies.has(chat.id);
    byId("send").disabled = isBusy(chat);
    byId("open-prompt").hidden = chat.turns.length === 0;

    const use = chat.contextUse;
    const meter = byId("context-meter");
    const context = server.factsOf(server.answerer)?.context;
    // A count from another model or another context says nothing of the next reply.
    const isKnown = use?.tokens > 0 && use.context === context && chat.turns.at(-1)?.models.at(-1) === server.answerer;
    meter.hidden = !isKnown;
    if (isKnown) Object.assign(meter, { max: context, value: use.tokens });
    const used = isKnown ? `${formatCount(use.tokens)} of ` : "";
    setText(byId("context-use"), context ? `Context: ${used}${plural(context, "token")}` : "");
  },

  start() {
    this.field.value = tabMemory.get("draft") ?? "";
    fitToText(this.field);
    this.field.oninput = () => this.noticeInput();
    this.field.onkeydown = event => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      this.send();
    };
    byId("composer").onsubmit = event => {
      event.preventDefault();
      this.send();
    };
    byId("stop").onclick = () => {
      replies.get(chats.open.id)?.interrupt("stopped");
      this.focus();
    };
    drawers.push(() => this.draw());
  },
};
