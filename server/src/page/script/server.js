// What is known of the server: whether it is there, which model will answer, and what has changed.

const POLL_MILLISECONDS = 1000;
/** A server that takes longer than this over a poll counts as away. */
const PATIENCE_MILLISECONDS = 10_000;

const server = {
  /** The last answer of `/page/server`. */
  state: null,
  /** Why the last poll failed, if it did. */
  failure: null,
  /** The last state in which nothing was loading. Changes are told against it. */
  settled: null,
  /** Whether the server has been away since then. */
  wasAway: false,
  /** The model that the user has picked. With none, the page follows whichever is loaded. */
  chosen: tabMemory.get("model") || null,
  pollsSent: 0,
  newestPollTaken: 0,

  get isReachable() {
    return this.state !== null && this.failure === null;
  },

  get needsKey() {
    return this.failure?.status === 401;
  },

  get models() {
    return this.state?.models ?? [];
  },

  get loading() {
    return this.models.find(model => model.status.value === "loading")?.id ?? null;
  },

  /** The model that the next request names, so that the one on the screen is the one that answers. */
  get answerer() {
    return this.chosen ?? this.loading ?? this.state?.current?.name ?? this.models[0]?.id ?? null;
  },

  /** The context, the defaults and so on of a model. They are known only of the one that was loaded last. */
  factsOf(name) {
    const current = this.state?.current;
    return current && current.name === name ? current : null;
  },

  choose(name) {
    this.chosen = name;
    tabMemory.set("model", name ?? "");
    redraw();
  },

  async poll() {
    const number = ++this.pollsSent;
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const outcome = await api.json("/page/server", { signal }).catch(error => error);
    // Polls may overlap, and an older one may be answered later.
    if (number < this.newestPollTaken) return;
    this.newestPollTaken = number;
    if (outcome instanceof Error) {
      this.failure = outcome;
      this.wasAway ||= !this.needsKey;
      // What was last said of it, such as that it is back, no longer holds.
      notices.dismiss("server");
    } else {
      this.take(outcome);
    }
    redraw();
  },

  take(state) {
    this.state = state;
    this.failure = null;
    if (!state.has_started || this.loading || state.current?.is_loaded === false) return;

    const news = this.settled ? newsOfServer(this.settled, state, this.wasAway) : [];
    if (this.chosen && !state.models.some(model => model.id === this.chosen)) {
      news.push(`${this.chosen}, which you chose, is no longer on offer.`);
      this.choose(null);
    }
    if (news.length > 0) notices.show("server", news.join(" "));
    this.settled = state;
    this.wasAway = false;
  },
};

/** Sentences that say how the server differs from what it was. */
function newsOfServer(before, after, wasAway) {
  const changes = changesOfModel(before.current, after.current);
  if (after.process !== before.process) return ["The server has restarted.", ...changes];
  return wasAway ? ["The server is back.", ...changes] : changes;
}

function changesOfModel(before, after) {
  if (!after) return before ? [`${before.name} is no longer loaded.`] : [];
  if (!before) return [`${after.name} is now loaded.`];

  const changes = [];
  if (after.name !== before.name) changes.push(`The loaded model is now ${after.name}, in place of ${before.name}.`);
  else if (after.fingerprint !== before.fingerprint)
    changes.push(`${after.name} is now a different model: it has the same name, but other weights.`);
  const aspects = {
    "The context": model => plural(model.context, "token"),
    "The cache": model => plural(model.slots, model.simulated ? "simulated slot" : "slot"),
    "The cache policy": model => model.policy,
  };
  for (const [subject, describe] of Object.entries(aspects)) {
    if (describe(after) !== describe(before))
      changes.push(`${subject} is now ${describe(after)}, in place of ${describe(before)}.`);
  }
  if (JSON.stringify(after.defaults) !== JSON.stringify(before.defaults))
    changes.push("The default settings have changed.");
  return changes;
}
