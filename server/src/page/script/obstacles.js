// What keeps a reply from starting in the open chat, and the notices that say so.

/**
 * A browser opens at most six connections to a server, for all its tabs together, and each reply holds one. The others
 * are for the two polls and for rendering. Without them a healthy server would seem to be away.
 */
const MOST_REPLIES = 3;

/** For each topic of a notice. `stands` takes the view of the turn whose edit is being saved, if there is one. */
const OBSTACLES = {
  editing: {
    // The editor hides the turn's old text, which is what the model would be sent.
    stands: savingView => [...transcript.views.values()].some(view => view.isEditing && view !== savingView),
    text: "Nothing was sent, since a turn is being edited. Save or cancel that edit first.",
  },
  crowded: {
    stands: () => [...chats.byId.values()].filter(isBusy).length >= MOST_REPLIES,
    text: `Nothing was sent, since ${MOST_REPLIES} replies are being written in other chats. Wait for one, or stop it.`,
  },
};

/** Whether a reply may start. If it may not, a notice says why. */
function admitReply(savingView = null) {
  for (const [topic, { stands, text }] of Object.entries(OBSTACLES)) {
    if (!stands(savingView)) continue;
    notices.show(topic, text);
    return false;
  }
  return true;
}

function dismissPastObstacles() {
  for (const [topic, { stands }] of Object.entries(OBSTACLES)) {
    if (notices.byTopic.has(topic) && !stands(null)) notices.dismiss(topic);
  }
}
