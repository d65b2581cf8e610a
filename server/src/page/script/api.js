// Calling the server.

/** The server has answered, with an error. Any other exception from a call means that the connection failed. */
class Refusal extends Error {
  constructor(error, status) {
    super(error.message);
    this.status = status;
    this.isContextFull = error.code === "context_length_exceeded";
  }
}

const api = {
  key: tabMemory.get("key") ?? "",

  setKey(key) {
    this.key = key;
    tabMemory.set("key", key);
  },

  /** A POST if there is a body, and otherwise a GET. */
  async call(path, { body, signal } = {}) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const method = body ? "POST" : "GET";
    const response = await fetch(PATH_PREFIX + path, {
      method,
      headers,
      body: JSON.stringify(body),
      signal,
      cache: "no-store",
    });
    if (response.ok) return response;
    // A proxy in front of the server gives errors in forms of its own.
    const answer = await response.json().catch(() => null);
    const error = answer?.error?.message ? answer.error : { message: `HTTP status ${response.status}` };
    throw new Refusal(error, response.status);
  },

  async json(path, options) {
    return (await this.call(path, options)).json();
  },

  /** Yields the data of each server-sent event, and `null` for other lines, which show that the server is alive. */
  async *events(path, options) {
    const response = await this.call(path, options);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinishedLine = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (unfinishedLine + part.value).split("\n");
      unfinishedLine = lines.pop();
      for (const line of lines) yield line.startsWith("data: {") ? JSON.parse(line.slice("data: ".length)) : null;
    }
  },
};

const describeFailure = error => (error instanceof Refusal ? error.message : "the server cannot be reached");
