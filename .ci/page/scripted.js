// Lets a test write a reply's stream piece by piece, which Playwright's own routes cannot. It runs before the page's
// script, and records every request for a reply or a rendering. All but the former go to the real server.

const realFetch = window.fetch;
const scripted = { isOn: false, requests: [], renderings: [], stream: null, isAborted: false };
window.scripted = scripted;

window.fetch = (address, options) => {
  if (address.endsWith("/page/markdown")) scripted.renderings.push(JSON.parse(options.body));
  if (!address.endsWith("/chat/completions")) return realFetch(address, options);
  scripted.requests.push(JSON.parse(options.body));
  if (!scripted.isOn) return realFetch(address, options);

  const body = new ReadableStream({
    start(stream) {
      scripted.stream = stream;
      scripted.isAborted = false;
      options.signal.onabort = () => {
        scripted.isAborted = true;
        stream.error(options.signal.reason);
      };
    },
  });
  return Promise.resolve(new Response(body));
};

/** Sends an event in two parts that are cut anywhere, even within a character, as a network may. */
scripted.send = data => {
  const bytes = new TextEncoder().encode(`data: ${data}\n\n: alive\n\n`);
  scripted.stream.enqueue(bytes.slice(0, bytes.length / 2));
  scripted.stream.enqueue(bytes.slice(bytes.length / 2));
};
