// A reply while it is being written: its request, its stream, and how it ends.

/** For each chat's id, the reply that this tab is writing in it. */
const replies = new Map();

const SAVE_MILLISECONDS = 1000;

class Reply {
  #chat;
  #turn;
  #aborter = new AbortController();
  #saver;
  #isOver = false;
  #pieces = 0;
  #firstPieceAt = 0;
  /** What the last chunks say. A stream that ends without a `finishReason` has broken off. */
  #finishReason = null;
  #timings = null;
  #usage = null;

  /** Makes the model write the chat's last turn, or go on with it if it has text. */
  static start(chat) {
    const reply = new Reply(chat);
    replies.set(chat.id, reply);
    reply.#run();
  }

  constructor(chat) {
    this.#chat = chat;
    this.#turn = chat.turns.at(-1);
  }

  /** Ends it for a reason of the page's own, and keeps what has come. */
  interrupt(ending) {
    this.#end(ending);
  }

  /** Ends it and saves nothing, since its turn or its chat is about to go. */
  discard() {
    this.#isOver = true;
    this.#turn.ending = "stopped";
    this.#aborter.abort();
    clearInterval(this.#saver);
    replies.delete(this.#chat.id);
  }

  async #run() {
    const body = {
      model: server.answerer,
      ...promptOf(this.#chat),
      ...settingsOf(this.#chat),
      stream: true,
      stream_options: { include_usage: true },
      reasoning_format: "auto",
    };
    Object.assign(this.#turn, { ending: "writing", problem: "", speed: "" });
    // Blank content is not part of the prompt, so it must not stay on the screen.
    if (!hasAnswer(this.#turn)) this.#turn.content = "";
    this.#chat.contextUse = null;
    chats.save(this.#chat);
    this.#saver = setInterval(() => this.#saveIfDue(), SAVE_MILLISECONDS / 2);
    announce("Waiting for the reply.");

    try {
      for await (const chunk of api.events("/v1/chat/completions", { body, signal: this.#aborter.signal })) {
        if (this.#isOver) return;
        if (chunk) this.#take(chunk);
        // A browser slows the timers of a hidden tab down, but not its streams.
        this.#saveIfDue();
      }
    } catch (error) {
      if (error instanceof Refusal) return this.#end(error.isContextFull ? "full" : "failed", error.message);
    }
    await this.#endWithStream();
  }

  #saveIfDue() {
    if (Date.now() - this.#chat.savedAt >= SAVE_MILLISECONDS) chats.save(this.#chat);
  }

  #take(chunk) {
    if (chunk.error) throw new Refusal(chunk.error);
    const choice = chunk.choices[0];
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    this.#timings = chunk.timings ?? this.#timings;
    this.#usage = chunk.usage ?? this.#usage;

    const content = choice?.delta.content ?? "";
    const thought = choice?.delta.reasoning_content ?? "";
    if (!content && !thought && !choice?.finish_reason) return;
    const turn = this.#turn;
    turn.content += content;
    turn.thought += thought;
    if (turn.models.at(-1) !== chunk.model) turn.models.push(chunk.model);
    this.#estimateSpeed();
    redraw();
  }

  /** The server counts tokens only at the end. Until then each piece of the stream is taken for one. */
  #estimateSpeed() {
    const FEWEST_PIECES = 5;
    if (this.#pieces === 0) this.#firstPieceAt = performance.now();
    this.#pieces += 1;
    const seconds = (performance.now() - this.#firstPieceAt) / 1000;
    if (this.#pieces >= FEWEST_PIECES && seconds > 0) {
      this.#turn.speed = `about ${((this.#pieces - 1) / seconds).toFixed(1)} tok/s`;
    }
  }

  async #endWithStream() {
    if (!this.#finishReason) return this.#end(this.#pieces > 0 ? "broken" : "unreached");

    // The request may have loaded a model, whose context the page does not know yet.
    const model = this.#turn.models.at(-1);
    if (!server.factsOf(model)) await server.poll();
    if (this.#isOver) return;
    const context = server.factsOf(model)?.context;
    const tokens = this.#usage?.total_tokens;
    // The last token of a reply is counted, though it takes no place in the context.
    if (context && tokens) this.#chat.contextUse = { tokens: Math.min(tokens, context), context };
    if (this.#timings) this.#turn.speed = describeSpeed(this.#timings);

    // The API has one word for the end of the context and for the limit on tokens.
    if (this.#finishReason === "length") this.#end(tokens >= context ? "context" : "limit");
    else this.#end(hasAnswer(this.#turn) ? "finished" : "empty");
  }

  #end(ending, problem = "") {
    if (this.#isOver) return;
    this.discard();
    Object.assign(this.#turn, { ending, problem });
    chats.save(this.#chat);
    announce(ending === "finished" ? `Reply: ${this.#turn.content}` : describeEnding(ending, this.#turn));
    server.poll();
  }
}

function describeSpeed({ predicted_n, predicted_per_second }) {
  const length = plural(predicted_n, "token");
  return predicted_per_second > 0 ? `${length}, ${predicted_per_second.toFixed(1)} tok/s` : length;
}

function startReplies() {
  addEventListener("pagehide", () => replies.forEach(reply => reply.interrupt("closed")));
}
