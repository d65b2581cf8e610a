// The cache panel: the live policy beside its shadows, over the same recent tokens. The server does the counting.

const hitPercentage = tally => 100 * (tally.policy_hit_rate ?? 0);
const fetchesPerToken = (tally, tokens) => tally.fetches / tokens;

const cachePanel = {
  /** The last answer of `/page/cache`, or else why there was none. */
  cache: null,
  failure: null,

  async poll() {
    if (!panes.isOpen("cache")) return;
    try {
      this.cache = await api.json("/page/cache", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
      policyForm.take(this.cache);
    } catch (error) {
      this.cache = null;
      this.failure = error;
    }
    this.draw();
  },

  draw() {
    const { cache, failure } = this;
    const hasExperts = cache?.map.cached_layers.length > 0;
    byId("cache-figures").hidden = !hasExperts;
    byId("simulated").hidden = !cache?.simulated;
    setText(byId("cache-summary"), cache ? summaryOf(cache) : `No figures: ${describeFailure(failure)}.`);
    byId("ram-summary").hidden = !cache?.ram_cache;
    if (cache?.ram_cache) setText(byId("ram-summary"), describeRamCache(cache.ram_cache, cache.tokens));
    if (!hasExperts) return;

    const { recent, history, tokens, map } = cache;
    setText(byId("compared"), describeWindow(recent));
    setText(byId("comparison-notes"), notesOn(recent));
    drawComparison(recent);
    fill(byId("charts"), { history, tokens }, () => {
      if (!history.some(span => span.tokens > 0)) return [];
      return [
        historyChart(cache, { title: "Hits, %", figure: hitPercentage }),
        historyChart(cache, { title: "Fetches a token", figure: fetchesPerToken }),
      ];
    });
    fill(byId("map"), map, () => [residencyMap(map)]);
    byId("legend-uncached").hidden = map.cached_layers.length === map.resident.length;
  },
};

function summaryOf({ model, map, slots, resident, simulated, ram_cache }) {
  if (map.experts === 0) return `${model} has no experts, so there is nothing to cache.`;
  if (ram_cache && slots === 0) return `No GPU caches experts of ${model}, so all come from RAM or from disk.`;
  if (map.cached_layers.length === 0) return `No layer of ${model} uses a cache, as its weights are placed now.`;
  if (slots === 0) return `${model} runs without a cache, so every expert is a miss. --moe-cache-mib gives it one.`;
  const summary = `${formatCount(resident)} of ${plural(slots, "slot")} hold experts of ${model}.`;
  return simulated ? `${summary} Without a GPU the cache is only counted, and makes nothing faster.` : summary;
}

/** The cache of the experts that stay on disk. Its figures run from the loading of the model. */
function describeRamCache({ policy, slots, experts, hit_rate, disk_bytes }, tokens) {
  const [name] = policy.split(":");
  const setUp = `Experts stay on disk, and RAM caches ${formatCount(slots)} of ${formatCount(experts)} under ${name}.`;
  if (hit_rate === null || tokens === 0) return setUp;
  const hits = (100 * hit_rate).toFixed(1);
  const mebibytes = (disk_bytes / 2 ** 20 / tokens).toFixed(1);
  return `${setUp} Since loading it has hit ${hits}%, and a decoded token has read ${mebibytes} MiB from disk.`;
}

function describeWindow({ tokens, follows_swap }) {
  if (tokens === 0)
    return follows_swap ? "No token has been decoded since the swap." : "No token has been decoded yet.";
  const count = plural(tokens, "token");
  return follows_swap ? `Over the ${count} since the swap` : `Over the last ${count}`;
}

function notesOn({ live, late, shadows, follows_swap }) {
  const notes = ["A hit is an expert that was held when it was needed. A fetch is a miss or a prefetch."];
  if (shadows.length > 0) notes.push("A shadow sees the same tokens, and only counts.");
  else notes.push("To compare other policies on the same tokens, serve with --shadow lru,slru.");
  if (follows_swap) notes.push("The live policy began with the experts that the last one left.");
  if (late > 0) {
    notes.push(`Of the live policy's ${plural(live.hits, "hit")}, ${formatCount(late)} came too late to be used.`);
    notes.push("They count, since a shadow is never late.");
  }
  return notes.join(" ");
}

/** The rows stay while their figures change, so that a button in one keeps the focus. */
function drawComparison(recent) {
  const body = byId("comparison-rows");
  const tallies = talliesOf(recent);
  const policies = tallies.map(tally => tally.policy);
  fill(body, policies, () => policies.map(comparisonRow));
  for (const [place, tally] of tallies.entries()) {
    const [, hits, fetches] = body.rows[place].cells;
    const hasFigures = tally.policy_hit_rate !== null;
    setText(hits, hasFigures ? `${hitPercentage(tally).toFixed(1)}%` : "–");
    setText(fetches, hasFigures ? fetchesPerToken(tally, recent.tokens).toFixed(1) : "–");
    fetches.title = `${formatCount(tally.misses)} missed and ${formatCount(tally.prefetches)} prefetched in all`;
  }
}

function comparisonRow(policy, place) {
  const [name, ...settings] = policy.split(":");
  const sample = svg(
    "svg",
    { viewBox: "0 0 22 8", "aria-hidden": true },
    svg("path", { class: seriesClass(place), d: "M0 4H22" }),
  );
  const heading = element("th", { scope: "row" }, sample, element("b", {}, name), place === 0 ? " live " : " shadow ");
  if (place > 0) {
    const use = button("Use", () => policyForm.swap(policy), "quiet");
    use.ariaLabel = `Use ${policy}`;
    heading.append(use);
  }
  heading.append(element("div", { className: "hint" }, settings.join(" ")));
  return element("tr", {}, heading, element("td"), element("td"));
}
