// One turn on the screen. Its elements last as long as it does, and with them the reader's folds and selection.

const THOUGHT_NOTE = "Sent with the reply. Many chat templates then drop it: see “Show the prompt”.";

class TurnView {
  markdown = new MarkdownView();
  #chat;
  #index;
  #showsSource = false;
  #editor = null;

  #heading = element("h2");
  #thoughtLabel = element("summary");
  #thoughtText = new Text();
  #thought = element(
    "details",
    { className: "thought" },
    this.#thoughtLabel,
    element("div", { className: "literal" }, this.#thoughtText),
    element("p", { className: "hint" }, THOUGHT_NOTE),
  );
  #sourceText = new Text();
  #source = element("div", { className: "literal source" }, this.#sourceText);
  #body = element("div", { className: "body" }, this.#source, this.markdown.element);
  #remark = element("div", { className: "remark" });
  #actions = element("span", { className: "actions" });
  #facts = element("span", { className: "speed" });
  #sourceToggle = button("Source", () => this.#toggleSource(), "quiet");
  #footer = element("footer", {}, this.#actions, this.#facts);
  element = element("article", {}, this.#heading, this.#thought, this.#body, this.#remark, this.#footer);

  get #turn() {
    return this.#chat.turns[this.#index];
  }

  get isEditing() {
    return this.#editor !== null;
  }

  /** `isLocked` while a reply is being written in the chat, which must then not change. */
  draw(chat, index, isLocked) {
    this.#chat = chat;
    this.#index = index;
    const turn = this.#turn;
    const ending = endingOf(chat, turn);
    const isWriting = ending === "writing" || ending === "elsewhere";
    this.element.classList.add(turn.role);
    this.element.classList.toggle("left-out", turn.isLeftOut);
    this.element.ariaBusy = isWriting;

    setText(this.#heading, headingOf(turn));
    this.#drawThought(isWriting);
    this.#drawBody();
    this.#drawRemark();
    this.#drawActions(isLocked);
    const isWaiting = isWriting && !turn.content && !turn.thought;
    const unformatted = this.markdown.refusal ? "too long to format" : "";
    setText(this.#facts, [isWaiting ? "Waiting for the model…" : turn.speed, unformatted].filter(Boolean).join(", "));
  }

  #drawThought(isWriting) {
    const turn = this.#turn;
    this.#thought.hidden = turn.thought === "";
    const label = isWriting && !hasAnswer(turn) ? "Thinking…" : "Thought";
    setText(this.#thoughtLabel, `${label} (${plural(turn.thought.length, "character")})`);
    extendText(this.#thoughtText, turn.thought);
  }

  /** A user's message is never formatted, so that pasted code stays as it is. */
  #drawBody() {
    const { role, content } = this.#turn;
    const isPlain = role === "user" || this.#showsSource;
    this.#body.hidden = this.isEditing;
    this.#footer.hidden = this.isEditing;
    this.#source.hidden = !isPlain;
    this.markdown.element.hidden = isPlain;
    this.#sourceToggle.ariaPressed = this.#showsSource;
    extendText(this.#sourceText, isPlain ? content : "");
    if (!isPlain) this.markdown.show(content);
  }

  #drawRemark() {
    const remark = remarkOn(this.#chat, this.#index);
    this.#remark.hidden = remark.text === "";
    fill(this.#remark, remark, () => [
      element("span", { className: "literal" }, remark.text),
      ...Object.entries(remark.ways).map(([label, command]) => button(label, () => this.#perform(command))),
    ]);
  }

  #drawActions(isLocked) {
    const { role, isLeftOut } = this.#turn;
    const isReply = role === "assistant";
    fill(this.#actions, { isLocked, isLeftOut }, () => {
      const actions = [copyButton(() => this.#turn.content)];
      const offer = (label, command) => actions.push(button(label, () => this.#perform(command), "quiet"));
      if (isReply) actions.push(this.#sourceToggle);
      if (isLocked) return actions;
      actions.push(button("Edit", () => this.#openEditor(), "quiet"));
      if (isReply) offer("Retry", "retry");
      offer("Delete", "deleteExchange");
      if (isReply && isLeftOut) offer("Send this exchange again", "sendAgain");
      return actions;
    });
  }

  /** Returns whether it was done. The focus goes to the composer, since the button that had it is about to go. */
  #perform(command, ...details) {
    if (isBusy(this.#chat)) {
      notices.show("busy", "A reply is still being written. Wait for it, or stop it first.");
      return false;
    }
    const savingView = command === "edit" ? this : null;
    if (startsReply(command, this.#turn) && !admitReply(savingView)) return false;
    commands[command](this.#chat, this.#index, ...details);
    composer.focus();
    return true;
  }

  #toggleSource() {
    this.#showsSource = !this.#showsSource;
    redraw();
  }

  #openEditor() {
    const { role, content } = this.#turn;
    const field = element("textarea", { value: content, ariaLabel: "Edited text", required: role === "user" });
    const save = element("button", { className: "primary" }, role === "user" ? "Save and send" : "Save");
    const cancel = () => {
      this.#closeEditor();
      composer.focus();
    };
    this.#editor = element(
      "form",
      { className: "editor" },
      field,
      element("div", { className: "buttons" }, button("Cancel", cancel), save),
    );
    this.#editor.onsubmit = event => {
      event.preventDefault();
      if (this.#perform("edit", field.value)) this.#closeEditor();
    };
    field.oninput = () => fitToText(field);
    field.onkeydown = event => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      if (!isSendKey(event)) return;
      event.preventDefault();
      save.click();
    };
    this.#body.after(this.#editor);
    this.#drawBody();
    fitToText(field);
    field.focus();
  }

  #closeEditor() {
    this.#editor.remove();
    this.#editor = null;
    redraw();
  }
}

function headingOf(turn) {
  const parts = [turn.role === "user" ? "You" : turn.models.join(", then ") || "Reply"];
  if (turn.isEdited) parts.push("edited by you");
  if (turn.isLeftOut) parts.push("not sent to the model");
  return parts.join(" · ");
}
