// Showing the server's condition, the choice of model, and the form for an API key.

/** What stands in the way of an answer, in a sentence or two, or nothing. */
function serverCondition() {
  const { state, failure } = server;
  if (server.needsKey) return api.key ? "The server does not accept this API key." : "The server needs an API key.";
  if (failure instanceof Refusal) return `The server is not available: ${failure.message}. The page keeps trying.`;
  if (failure) return "The server cannot be reached. Your chats are still here, and the page keeps trying.";
  if (!state) return "";
  if (server.loading) return `The server is loading ${server.loading}.`;
  if (!state.has_started) return "The server is starting.";
  const loadFailure = server.models.find(model => model.id === server.answerer)?.status.error;
  return loadFailure ? `The server ${loadFailure}. A message makes it try again, or you can choose another model.` : "";
}

function describeAnswerer() {
  if (!server.isReachable) return "No model can answer now.";
  const current = server.state.current;
  const isLoaded = server.factsOf(server.answerer)?.is_loaded;
  if (isLoaded) return `${server.answerer} will answer.`;
  const replaced = current?.is_loaded ? ` in place of ${current.name}` : "";
  return `${server.answerer} will answer, once it is loaded${replaced}.`;
}

function modelOption({ id, status }) {
  const remark = status.failed ? "failed to load" : { loading: "loading", unloaded: "not loaded" }[status.value];
  return { id, label: remark ? `${id} (${remark})` : id };
}

function drawServer() {
  setText(byId("condition"), serverCondition());
  setText(byId("answerer"), describeAnswerer());
  byId("unlock").hidden = !server.needsKey;

  const select = byId("model");
  const options = server.models.map(modelOption);
  fill(select, options, () => options.map(({ id, label }) => new Option(label, id)));
  if (select.value !== server.answerer) select.value = server.answerer;
  select.disabled = !server.isReachable;
}

function startServerView() {
  byId("model").onchange = event => server.choose(event.target.value);
  byId("unlock").onsubmit = event => {
    event.preventDefault();
    api.setKey(byId("key").value.trim());
    server.poll();
  };
  drawers.push(drawServer);
}
