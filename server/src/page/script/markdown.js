// A reply's text on the screen. The server renders its Markdown, and whatever is not rendered yet is shown as plain
// text, so that all of a reply can be read even while the server is away.

/** The least time between two requests while a reply streams, since rendering takes a core from the model. */
const RENDER_MILLISECONDS = 200;

class MarkdownView {
  element = element("div", { className: "markdown" });
  #text = "";
  /** The text that the blocks were made from. The rest is in `#tail`. */
  #shownText = "";
  /** The elements on the screen, each with the HTML that it came from. */
  #blocks = [];
  #tail = new Text();
  #tailHolder = element("span", { className: "literal" }, this.#tail);
  /** The server's latest rendering, which may not be on the screen yet. */
  #rendering = { text: "", html: "", isHighlighted: false };
  #isRenderingShown = true;
  /** Why the server will not render this text, if it will not. */
  refusal = "";

  constructor() {
    this.element.append(this.#tailHolder);
  }

  show(text) {
    if (!text.startsWith(this.#text)) this.#clear();
    this.#text = text;
    if (!this.#isRenderingShown) this.#showRendering();
    // Rendering drops the space at the end of a text, which the next word needs.
    const hasTail = text !== this.#shownText;
    extendText(this.#tail, hasTail ? text.slice(this.#shownText.trimEnd().length) : "");
  }

  get needsRendering() {
    return !this.refusal && this.#rendering.text !== this.#text;
  }

  get needsHighlighting() {
    return !this.refusal && !this.#rendering.isHighlighted && this.#rendering.html.includes('<code class="language-');
  }

  async render({ highlight }) {
    const text = this.#text;
    try {
      const { html } = await api.json("/page/markdown", { body: { text, highlight } });
      if (!this.#text.startsWith(text)) return;
      this.#rendering = { text, html, isHighlighted: highlight };
      this.#isRenderingShown = false;
    } catch (error) {
      const isLasting = [400, 413].includes(error.status);
      if (isLasting) this.refusal = error.message;
      else await pause(POLL_MILLISECONDS);
    }
    redraw();
  }

  #clear() {
    this.#shownText = "";
    this.#blocks = [];
    this.#rendering = { text: "", html: "", isHighlighted: false };
    this.#isRenderingShown = true;
    this.refusal = "";
    this.element.replaceChildren(this.#tailHolder);
  }

  /** Replaces only the blocks that differ, and waits while the reader is selecting or clicking in one of those. */
  #showRendering() {
    const parsed = [...element("template", { innerHTML: this.#rendering.html }).content.children];
    let same = 0;
    while (same < this.#blocks.length && this.#blocks[same].html === parsed[same]?.outerHTML) same += 1;

    const outdated = this.#blocks.slice(same).map(block => block.element);
    const isInUse = part => hasSelectionIn(part) || part.matches(":active");
    if (outdated.some(isInUse) || (this.#tail.length > 0 && isInUse(this.#tailHolder))) return;

    const scrolled = outdated[0]?.querySelector("pre")?.scrollLeft;
    for (const block of outdated) block.remove();
    const fresh = parsed.slice(same).map(block => ({ html: block.outerHTML, element: equipped(block) }));
    this.#blocks.splice(same, Infinity, ...fresh);
    this.element.append(...fresh.map(block => block.element));
    if (scrolled) fresh[0]?.element.querySelector("pre")?.scrollTo({ left: scrolled });

    this.#shownText = this.#rendering.text;
    this.#isRenderingShown = true;
    (endOfText(this.#blocks.at(-1)?.element) ?? this.element).append(this.#tailHolder);
  }
}

/** Sets a text node's text. If that only grows, a selection in it stays. */
function extendText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

/** The element of a block in which more text would go on, if it has one. */
function endOfText(block) {
  return [...(block?.querySelectorAll("p, li, pre > code, h1, h2, h3, h4, h5, h6") ?? [])].at(-1);
}

/** Wraps a block, makes its links open elsewhere, and gives its code a heading with a button to copy it. */
function equipped(block) {
  const wrapper = element("div", { className: "block" }, block);
  for (const link of wrapper.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of wrapper.querySelectorAll("pre > code")) {
    const pre = code.parentElement;
    const language = code.className.replace("language-", "");
    const heading = element(
      "div",
      { className: "code-heading" },
      language,
      copyButton(() => code.textContent),
    );
    const frame = element("div", { className: "code" }, heading);
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return wrapper;
}

let isRendering = false;

/** Renders one of the views that need it, the last first. Code is coloured only while this tab awaits no reply. */
async function renderNext(views) {
  if (isRendering || !server.isReachable) return;
  const unrendered = views.findLast(view => view.needsRendering);
  const uncoloured = replies.size === 0 ? views.findLast(view => view.needsHighlighting) : null;
  if (!unrendered && !uncoloured) return;

  isRendering = true;
  await (unrendered ?? uncoloured).render({ highlight: !unrendered });
  if (isBusy(chats.open)) await pause(RENDER_MILLISECONDS);
  isRendering = false;
  redraw();
}
