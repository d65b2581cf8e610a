// Making and changing elements. Text always goes in as text: only markdown.js ever parses HTML.

const byId = id => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(label, onclick, className = "") {
  return element("button", { type: "button", className, onclick }, label);
}

/** Leaves unchanged text alone, so that a selection in it survives and a screen reader does not repeat it. */
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** For each element that `fill` has filled, the JSON of what it shows. */
const filledFrom = new WeakMap();

/** Gives an element the children that `make` returns, but only if `data` has changed. That keeps the focus in place. */
function fill(target, data, make) {
  const json = JSON.stringify(data);
  if (filledFrom.get(target) === json) return;
  filledFrom.set(target, json);
  target.replaceChildren(...make());
}

function hasSelectionIn(target) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(target);
}

/** The functions that bring each part of the page up to date. Each changes only what differs. */
const drawers = [];
let isRedrawDue = false;

/** Call it after any change of state. However often it is called, the page is drawn once a frame. */
function redraw() {
  if (isRedrawDue) return;
  isRedrawDue = true;
  requestAnimationFrame(() => {
    isRedrawDue = false;
    for (const draw of drawers) draw();
  });
}

const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

const formatCount = count => count.toLocaleString("en");

const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Whether a key press is an Enter that means "send". */
function isSendKey(event) {
  // An input method confirms a word with Enter. Safari ends the composition first, and then gives the code 229.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return false;
  if (event.ctrlKey || event.metaKey) return true;
  // A keyboard on a touch screen has no Shift+Enter, so there Enter breaks the line.
  return !event.shiftKey && !event.altKey && !matchMedia("(pointer: coarse)").matches;
}

function fitToText(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine a browser offers only this older way.
  const supply = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const hasCopied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!hasCopied) throw new Error("the browser refused");
}

function copyButton(getText) {
  const copier = button("Copy", copy, "quiet");
  async function copy() {
    copier.textContent = await copyText(getText()).then(
      () => "Copied",
      () => "Not copied",
    );
    announce(copier.textContent);
    await pause(1500);
    copier.textContent = "Copy";
  }
  return copier;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
