// Starts each part of the page, and then keeps asking the server how it is.

async function pollForever() {
  for (;;) {
    if (!document.hidden) await Promise.all([server.poll(), cachePanel.poll()]);
    await pause(POLL_MILLISECONDS);
  }
}

startChats();
startReplies();
startServerView();
startChatList();
startDialogs();
transcript.start();
composer.start();
panes.start();
policyForm.start();
pollForever();
