// The cache panel's pictures, as SVG: a chart of each figure over time, and the map of resident experts.

function svg(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The least of 1, 2, 5, 10, 20 and so on that parts a range into at most `most` steps. */
function tickStep(range, most) {
  for (let power = 1; ; power *= 10) {
    const step = [power, 2 * power, 5 * power].find(candidate => range / candidate <= most);
    if (step) return step;
  }
}

/** The round numbers from `least` to `most`. */
function ticksOf({ least, most }, count) {
  const step = tickStep(most - least, count);
  const ticks = [];
  for (let tick = Math.ceil(least / step) * step; tick <= most; tick += step) ticks.push(tick);
  return ticks;
}

/** A picture with two axes. Each axis has a `title`, and the values at its two ends in `least` and `most`. */
class Plot {
  static WIDTH = 320;
  left = 42;
  right = Plot.WIDTH - 10;
  top = 14;

  constructor({ description, height, across, up }) {
    this.across = across;
    this.up = up;
    this.height = height;
    this.bottom = height - 32;
    this.element = svg("svg", { viewBox: `0 0 ${Plot.WIDTH} ${height}`, role: "img", "aria-label": description });
    this.add("text", { x: (this.left + this.right) / 2, y: height - 3, "text-anchor": "middle" }, across.title);
    const turned = `translate(10 ${(this.top + this.bottom) / 2}) rotate(-90)`;
    this.add("text", { transform: turned, "text-anchor": "middle" }, up.title);
  }

  x(value) {
    const { least, most } = this.across;
    return this.left + ((value - least) / (most - least)) * (this.right - this.left);
  }

  y(value) {
    const { least, most } = this.up;
    return this.bottom - ((value - least) / (most - least)) * (this.bottom - this.top);
  }

  add(tag, attributes, ...children) {
    return this.element.appendChild(svg(tag, attributes, ...children));
  }

  labelAcross(value, at = value) {
    this.add("path", { class: "grid", d: `M${this.x(at)} ${this.bottom}v4` });
    this.add("text", { x: this.x(at), y: this.bottom + 15, "text-anchor": "middle" }, formatCount(value));
  }

  labelUp(value, at = value) {
    this.add("text", { x: this.left - 5, y: this.y(at) + 3.5, "text-anchor": "end" }, formatCount(value));
  }
}

/** A span's tallies: the live policy's, and then those of the shadows. */
const talliesOf = span => [span.live, ...span.shadows];

/** The class that gives a policy its colour and dashes, by its place in `talliesOf`. cache.css has five for shadows. */
const seriesClass = place => (place === 0 ? "series live" : `series shadow-${(place - 1) % 5}`);

/** A step for each span and policy, and a line at each swap. `figure` takes a tally and its span's tokens. */
function historyChart({ history, tokens }, { title, figure }) {
  const spans = [];
  let start = tokens - history.reduce((sum, span) => sum + span.tokens, 0);
  for (const span of history) {
    const values = span.tokens > 0 ? talliesOf(span).map(tally => figure(tally, span.tokens)) : [];
    spans.push({ start, end: start + span.tokens, values, swappedIn: span.follows_swap ? span.live.policy : null });
    start += span.tokens;
  }
  const highest = Math.max(1, ...spans.flatMap(span => span.values));
  const step = tickStep(highest, 4);
  const across = { title: "Decoded tokens", least: spans[0].start, most: tokens };
  const up = { title, least: 0, most: Math.ceil(highest / step) * step };
  const swaps = spans.filter(span => span.swappedIn);
  const extent = `the last ${plural(tokens - across.least, "token")}, with ${plural(swaps.length, "swap")}`;
  const description = `${title}, for each policy over ${extent}`;
  const plot = new Plot({ description, height: 140, across, up });

  for (const tick of ticksOf(across, 5)) plot.labelAcross(tick);
  for (const tick of ticksOf(up, 4)) {
    plot.labelUp(tick);
    plot.add("path", { class: "grid", d: `M${plot.left} ${plot.y(tick)}H${plot.right}` });
  }
  for (const place of talliesOf(history[0]).keys()) {
    const steps = spans
      .filter(span => span.values.length > 0)
      .map(span => `${plot.x(span.start)} ${plot.y(span.values[place])}H${plot.x(span.end)}`);
    plot.add("path", { class: seriesClass(place), d: `M${steps.join("L")}` });
  }
  markSwaps(plot, swaps);
  return plot.element;
}

/** Names each swap to the right of its line if there is room there. The latest is named in any case. */
function markSwaps(plot, swaps) {
  const LETTER_WIDTH = 6;
  let freeUpTo = Plot.WIDTH;
  for (const { start, swappedIn } of swaps.toReversed()) {
    const x = plot.x(start);
    plot.add(
      "path",
      { class: "swap", d: `M${x} 2V${plot.bottom}` },
      svg("title", {}, `Swap to ${swappedIn} after token ${start}`),
    );
    const label = `to ${parseSpecification(swappedIn).name}`;
    const width = (label.length + 1) * LETTER_WIDTH;
    if (x + width <= freeUpTo) {
      plot.add("text", { x: x + 3, y: 9 }, label);
      freeUpTo = x;
    } else if (freeUpTo === Plot.WIDTH) {
      plot.add("text", { x: x - 3, y: 9, "text-anchor": "end" }, label);
      freeUpTo = x - width;
    }
  }
}

/** A row for each layer from the top down, and a column for each expert. */
function residencyMap({ experts, resident, cached_layers }) {
  const layers = resident.length;
  const count = resident.reduce((sum, row) => sum + row.length, 0);
  const extent = `${plural(layers, "layer")} of ${plural(experts, "expert")}`;
  const plot = new Plot({
    description: `${plural(count, "expert")} in the cache, among ${extent}`,
    height: 46 + Math.min(220, layers * 16),
    across: { title: "Expert", least: 0, most: experts },
    up: { title: "Layer", least: layers, most: 0 },
  });
  for (const expert of ticksOf({ least: 0, most: experts - 1 }, 7)) plot.labelAcross(expert, expert + 0.5);
  for (const layer of ticksOf({ least: 0, most: layers - 1 }, 7)) plot.labelUp(layer, layer + 0.5);

  // A cell fills a little less than its place, so that neighbours can be told apart.
  const FILLED = 0.88;
  const width = plot.x(1) - plot.x(0);
  const height = (plot.y(1) - plot.y(0)) * FILLED;
  const box = (layer, expert, cells) =>
    `M${plot.x(expert)} ${plot.y(layer)}h${width * cells}v${height}h${-width * cells}z`;
  for (const layer of resident.keys()) {
    plot.add("path", { class: cached_layers.includes(layer) ? "absent" : "uncached", d: box(layer, 0, experts) });
  }
  const cells = resident.flatMap((row, layer) => row.map(expert => box(layer, expert, FILLED)));
  plot.add("path", { class: "resident", d: cells.join("") });
  return plot.element;
}
