// Notices above the conversation. Each has a topic, and a newer one takes the place of an older on the same topic.

const notices = {
  byTopic: new Map(),

  /** `actions` has a function for each label of a button. */
  show(topic, text, actions = {}) {
    this.dismiss(topic);
    const notice = element("div", { className: `notice ${topic}` }, element("span", {}, text));
    for (const [label, act] of Object.entries({ ...actions, Dismiss: () => this.dismiss(topic) })) {
      notice.append(button(label, act, "quiet"));
    }
    this.byTopic.set(topic, notice);
    byId("notices").append(notice);
  },

  dismiss(topic) {
    this.byTopic.get(topic)?.remove();
    this.byTopic.delete(topic);
  },
};

/** Says something to a screen reader only. */
function announce(text) {
  byId("announcement").textContent = text;
}
