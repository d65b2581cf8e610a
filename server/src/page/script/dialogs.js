// The two dialogs: a chat's settings, and its prompt as the model reads it.

function openSettings() {
  const fields = byId("settings-form").elements;
  for (const name of Object.keys(newChat().settings)) fields[name].value = chats.open.settings[name];
  const defaults = server.factsOf(server.answerer)?.defaults ?? {};
  fields.temperature.placeholder = defaults.temperature ?? "";
  fields.top_p.placeholder = defaults.top_p ?? "";
  fields.max_tokens.placeholder = defaults.max_tokens < 0 ? "No limit" : (defaults.max_tokens ?? "");
  setText(byId("settings-problem"), "");
  byId("settings").showModal();
}

function saveSettings(event) {
  event.preventDefault();
  const fields = event.target.elements;
  // A reply that is being written was asked for under the settings on the screen, so those must stay until it ends.
  if (isBusy(chats.open)) {
    setText(byId("settings-problem"), "A reply is still being written. Save once it has ended.");
    return;
  }
  const names = Object.keys(newChat().settings);
  commands.changeSettings(chats.open, Object.fromEntries(names.map(name => [name, fields[name].value])));
  byId("settings").close();
}

async function openPrompt() {
  const show = (note, prompt = "") => {
    setText(byId("prompt-note"), note);
    setText(byId("prompt-text"), prompt);
  };
  show("Asking the server…");
  byId("prompt").showModal();

  const model = server.answerer;
  // Asking would make the server load it, and a look should cost nobody their model.
  if (server.isReachable && !server.factsOf(model)) return show(`The prompt can be shown once ${model} is loaded.`);
  const next = { role: "user", content: composer.field.value || "(your next message)" };
  const body = { model, messages: [...messagesOf(chats.open), next], ...settingsOf(chats.open) };
  try {
    const { prompt } = await api.json("/apply-template", { body });
    show(
      `This is what ${model} will read with your next message: the conversation, as its chat template writes it.`,
      prompt,
    );
  } catch (error) {
    show(`The prompt cannot be shown: ${describeFailure(error)}.`);
  }
}

function startDialogs() {
  byId("open-settings").onclick = openSettings;
  byId("settings-form").onsubmit = saveSettings;
  byId("download-chat").onclick = () => downloadChat(chats.open);
  byId("open-prompt").onclick = openPrompt;
  for (const closer of document.querySelectorAll("[data-closes]"))
    closer.onclick = () => closer.closest("dialog").close();
}
