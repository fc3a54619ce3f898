// Talking to `lumabri api`. Whatever goes wrong becomes a ServerError that names a remedy.

import { openStorage } from "./storage.js";
import { sentence } from "./words.js";

const STATE_PATIENCE_S = 5;
const STREAM_PATIENCE_S = 30; // A stream that is alive says something at least every five seconds.

const NO_ANSWER = "The server does not answer. Check that lumabri api is running, and can be reached.";
const BROKE_OFF = "The reply broke off before its end. Check that lumabri api is running, and retry.";
const SILENT = "The server went silent during the reply. Check that its machine is awake, and retry.";
const NOT_OURS = "Something other than Lumabri answered. Check the address, and any proxy in between.";

export class ServerError extends Error {
  /** `code` is the API's own, such as "invalid_api_key". */
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

const session = openStorage("sessionStorage");
let apiKey = session?.getItem("api-key");

export const hasKey = () => Boolean(apiKey);

export function setKey(key) {
  apiKey = key.trim();
  session?.setItem("api-key", apiKey);
}

/** What `GET /swarm` says of this model, or of the server's first. */
export async function fetchState(model) {
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), STATE_PATIENCE_S * 1000);
  try {
    const path = `swarm?${new URLSearchParams({ model })}`;
    return await (await call(path, { signal: patience.signal })).json();
  } catch (error) {
    throw explain(error, NO_ANSWER);
  } finally {
    clearTimeout(timer);
  }
}

/** The chunks of a chat completion. It ends without an error only after a `finish_reason`. */
export async function* streamReply(request, stopSignal) {
  const patience = new AbortController();
  const signal = AbortSignal.any([stopSignal, patience.signal]);
  const body = JSON.stringify({ ...request, stream: true });
  let response, timer;
  const wait = () => {
    clearTimeout(timer);
    timer = setTimeout(() => patience.abort(), STREAM_PATIENCE_S * 1000);
  };
  try {
    // The headers have no deadline, since they wait while a model is fetched and opened.
    response = await call("v1/chat/completions", { method: "POST", body, signal });
    wait();
    for await (const chunk of readEvents(response, wait)) {
      if (chunk.error) throw new ServerError(sentence(chunk.error.message), chunk.error.code);
      yield chunk;
      if (chunk.choices[0].finish_reason) return;
    }
    throw new ServerError(BROKE_OFF);
  } catch (error) {
    throw explain(error, patience.signal.aborted ? SILENT : response ? BROKE_OFF : NO_ANSWER);
  } finally {
    clearTimeout(timer);
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${utf8Bytes(apiKey)}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") throw new ServerError(sentence(error.message), error.code);
  throw new ServerError(
    `A proxy answered with status ${response.status}. Check that lumabri api is running behind it.`,
  );
}

/** A header takes one byte for each character, and the server compares a key's UTF-8. */
function utf8Bytes(text) {
  return String.fromCharCode(...new TextEncoder().encode(text.replace(/[\0-\x1f]/g, "")));
}

async function* readEvents(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    onBytes();
    const events = (unfinished + part.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

function explain(error, message) {
  if (error instanceof ServerError) return error;
  return new ServerError(error instanceof SyntaxError ? NOT_OURS : message);
}
