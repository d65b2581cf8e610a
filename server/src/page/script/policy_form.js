// The form that swaps the cache's policy. A policy is named by a *specification*, such as `slru:protected=0.8`.

/** The parameter that every policy has, and that the server lists for none. */
const PER_LAYER = "per-layer";

function parseSpecification(specification) {
  const [name, ...settings] = specification.split(":");
  return { name, values: Object.fromEntries(settings.map(setting => setting.split("="))) };
}

const policyForm = {
  kinds: [],
  /** For each policy's name, its specification as last seen, so that choosing it keeps its parameters. */
  lastSeen: new Map(),
  live: null,
  /** Whether the user has changed the form and not yet swapped. Until then it does not follow the live policy. */
  isTouched: false,

  take(cache) {
    const remember = specification => this.lastSeen.set(parseSpecification(specification).name, specification);
    for (const { policy } of cache.recent.shadows) {
      if (!this.lastSeen.has(parseSpecification(policy).name)) remember(policy);
    }
    for (const span of cache.history) remember(span.live.policy);
    remember(cache.policy);

    this.kinds = cache.kinds;
    const names = cache.kinds.map(kind => kind.name);
    fill(byId("policy"), names, () => names.map(name => new Option(name)));
    if (cache.policy !== this.live && !this.isTouched) this.show(cache.policy);
    this.live = cache.policy;
  },

  show(specification) {
    const { name, values } = parseSpecification(specification);
    const kind = this.kinds.find(kind => kind.name === name);
    byId("policy").value = name;
    byId("per-layer").checked = values[PER_LAYER] === "1";
    setText(byId("policy-summary"), kind?.summary ?? "");
    byId("parameters").replaceChildren(...(kind?.parameters ?? []).map(parameter => parameterField(parameter, values)));
  },

  specification() {
    const settings = [...byId("parameters").querySelectorAll("input")].map(input => `${input.name}=${input.value}`);
    if (byId("per-layer").checked) settings.push(`${PER_LAYER}=1`);
    return [byId("policy").value, ...settings].join(":");
  },

  async swap(policy) {
    setText(byId("policy-problem"), "");
    try {
      const { resolved_policy } = await api.json("/v1/cache", { body: { policy } });
      this.isTouched = false;
      if (this.specification() !== resolved_policy) this.show(resolved_policy);
    } catch (error) {
      setText(byId("policy-problem"), `Not swapped: ${describeFailure(error)}.`);
    }
    await Promise.all([server.poll(), cachePanel.poll()]);
  },

  start() {
    const form = byId("policy-form");
    form.oninput = () => {
      this.isTouched = true;
    };
    form.onsubmit = event => {
      event.preventDefault();
      this.swap(this.specification());
    };
    byId("policy").onchange = ({ target }) => this.show(this.lastSeen.get(target.value) ?? target.value);
  },
};

function parameterField(parameter, values) {
  const input = element("input", {
    type: "number",
    name: parameter.name,
    value: values[parameter.name] ?? parameter.default,
    // An endless range has `null` for its end.
    min: parameter.least ?? "",
    max: parameter.most ?? "",
    step: parameter.is_whole ? "1" : "any",
    required: true,
  });
  return element(
    "label",
    {},
    element("code", {}, parameter.name),
    input,
    element("span", { className: "hint" }, parameter.help),
  );
}
