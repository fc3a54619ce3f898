// One conversation. The turns that it shows are exactly those that the model is sent: a message
// that gets no reply goes back to being a draft.

import { streamReply } from "./server.js";
import * as storage from "./storage.js";

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Chat {
  /** The reply that is on its way: { turn, earlier turns, progress, controller }. */
  running = null;
  /** Why the last request failed: { message, wasRetry }. */
  failure = null;
  isStored = false;
  hasRoom = true;

  /** `record` is in the format of storage.js. `onChange` is called whenever there is news. */
  constructor(id, record, onChange) {
    Object.assign(this, { id, record, onChange });
  }

  /** An empty chat, with the model and the settings of `like`. */
  static begin(like, onChange) {
    const { model = "", system = "", sampling = {} } = like?.record ?? {};
    const record = { format: storage.FORMAT, changed_at: Date.now(), model, system, sampling };
    return new Chat(newId(), { ...record, draft: "", turns: [] }, onChange);
  }

  get turns() {
    return this.running ? [...this.running.earlier, this.running.turn] : this.record.turns;
  }

  get title() {
    return (this.turns[0]?.prompt ?? this.record.draft).trim().slice(0, 80) || "Empty chat";
  }

  /** A message that failed is a draft again, and once that is erased there is nothing to repeat. */
  get canTryAgain() {
    return Boolean(this.failure?.wasRetry || (this.failure && this.record.draft.trim()));
  }

  /** Send the draft. `canReason` is whether the model takes the setting for reasoning. */
  send(canReason) {
    const prompt = this.record.draft;
    this.record.draft = "";
    this.#ask(prompt, this.record.turns, canReason);
  }

  /** Repeat the request that failed, or else replace the last reply. */
  retry(canReason) {
    const { draft, turns } = this.record;
    if (this.failure && !this.failure.wasRetry && draft.trim()) this.send(canReason);
    else if (turns.length) this.#ask(turns.at(-1).prompt, turns.slice(0, -1), canReason);
  }

  stop() {
    this.running?.controller.abort();
  }

  /** Store the chat as it would be if its reply stopped now. */
  save() {
    this.isStored = true;
    this.hasRoom = storage.save(this.id, this.#settled());
  }

  /** Stop, and store nothing more. */
  abandon() {
    this.stop();
    this.isStored = false;
  }

  async #ask(prompt, earlier, canReason) {
    const { model } = this.record;
    const turn = { prompt, answer: "", reasoning: "", model, ending: null, notices: [], summary: null };
    const controller = new AbortController();
    this.running = { turn, earlier, progress: null, controller };
    this.failure = null;
    this.record.changed_at = Date.now();
    this.save();
    this.onChange();
    try {
      for await (const chunk of streamReply(this.#request(canReason), controller.signal)) {
        this.#take(chunk);
        this.onChange();
      }
    } catch (error) {
      if (!controller.signal.aborted) this.#fail(error);
    }
    this.record = this.#settled();
    this.running = null;
    if (this.isStored) this.save();
    this.onChange();
  }

  #request(canReason) {
    const { model, system, sampling } = this.record;
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const { prompt, answer, reasoning } of this.running.earlier) {
      messages.push({ role: "user", content: prompt });
      messages.push({ role: "assistant", content: answer, reasoning_content: reasoning || undefined });
    }
    messages.push({ role: "user", content: this.running.turn.prompt });
    const thinking = canReason ? sampling.thinking : undefined;
    return { ...sampling, thinking, model, messages, drop_oldest: true, return_progress: true };
  }

  #take({ choices: [{ delta, finish_reason }], prompt_progress, notices, lumabri }) {
    const { turn } = this.running;
    turn.answer += delta.content ?? "";
    turn.reasoning += delta.reasoning_content ?? "";
    turn.notices.push(...(notices ?? []));
    if (prompt_progress) this.running.progress = prompt_progress;
    if (finish_reason) {
      const { decode_tok_s, rows_checked, rows_unchecked, dropped, seed } = lumabri;
      turn.summary = { decode_tok_s, rows_checked, rows_unchecked, dropped, seed };
      turn.ending = finish_reason;
    }
  }

  #fail({ message, code }) {
    const { turn } = this.running;
    // What came before a failed check may be a lying peer's, and must not feed the next reply.
    if (code === "audit_failed") turn.answer = turn.reasoning = "";
    if (this.#hasReply) turn.ending = "broken";
    this.failure = { message, wasRetry: this.#hasReply || this.#isRetry };
  }

  get #hasReply() {
    const { answer, reasoning, ending } = this.running.turn;
    return Boolean(answer || reasoning || ending);
  }

  get #isRetry() {
    return this.running.earlier.length < this.record.turns.length;
  }

  #settled() {
    if (!this.running) return this.record;
    const { turn, earlier } = this.running;
    if (this.#hasReply) {
      return { ...this.record, turns: [...earlier, { ...turn, ending: turn.ending ?? "stopped" }] };
    }
    if (this.#isRetry) return this.record;
    return { ...this.record, draft: [turn.prompt, this.record.draft].filter(Boolean).join("\n\n") };
  }
}
