// HTTP calls to the service. Media is fetched here too, because a src attribute cannot send the API key.
//
// A call fails once the service has been silent for `silenceS`. An error that may pass is `transient`.

import { parseJson, toJson } from "./json.js";
import { apiKey } from "./key.js";

const SILENCE_S = 10;
const SLOWEST_UPLOAD_BYTES_PER_S = 100_000;
const RETRY_MS = 1000;

const transient = (message) => Object.assign(new Error(message), { transient: true });

// Resolves to the response, and the chunks of its body.
async function send(path, options) {
  const { body, method = body ? "POST" : "GET", signal, silenceS = SILENCE_S } = options;
  const headers = { "Content-Type": "application/json", ...options.headers };
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const text = body && toJson(body);
  const stop = new AbortController(), either = AbortSignal.any([stop.signal, signal ?? stop.signal]);
  async function within(seconds, waiting) {
    const message = `The service has not answered for ${Math.round(seconds)} s.`;
    const timer = setTimeout(() => stop.abort(transient(message)), seconds * 1000);
    try {
      return await waiting;
    } catch {
      throw either.aborted ? either.reason : transient("The service cannot be reached. Is it still running?");
    } finally {
      clearTimeout(timer);
    }
  }
  async function* read(reader) {
    try {
      for (let chunk; !(chunk = await within(silenceS, reader.read())).done;) yield chunk.value;
    } finally {
      stop.abort(); // hangs up if the caller stops reading
    }
  }
  const uploadS = (text?.length ?? 0) / SLOWEST_UPLOAD_BYTES_PER_S;
  const response = await within(
    silenceS + uploadS,
    fetch(path, { method, headers, body: text, signal: either }),
  );
  return { response, chunks: read(response.body.getReader()) };
}

async function open(path, options = {}) {
  const { response, chunks } = await send(path, options), type = response.headers.get("content-type");
  const whole = async () => new Blob(await Array.fromAsync(chunks), { type });
  if (response.ok || options.anyStatus) return { chunks, whole };
  const { error } = await new Response(await whole()).json().catch(() => ({}));
  // An answer without our error comes from a proxy. Serve's says 404 while the service restarts.
  if (!error) throw transient(`The service is not ready: its address answered ${response.status}.`);
  const { status } = response;
  throw Object.assign(new Error(error.message ?? error), {
    status,
    transient: status > 500 || status === 429,
  });
}

export const blob = async (path, options) => (await open(path, options)).whole();
export const json = async (path, options) => parseJson(await (await blob(path, options)).text());

// Yields the parsed JSON of each server-sent event.
export async function* events(path, options) {
  const decoder = new TextDecoder();
  let pending = "";
  for await (const chunk of (await open(path, options)).chunks) {
    const lines = (pending + decoder.decode(chunk, { stream: true })).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield parseJson(line.slice(6));
  }
}

export const pause = (ms = RETRY_MS) => new Promise((resume) => setTimeout(resume, ms));

// Tries `call` again after each transient error, until `signal` aborts.
export async function persist(call, signal) {
  for (;; await pause()) {
    signal?.throwIfAborted();
    try {
      return await call();
    } catch (error) {
      if (!error.transient) throw error;
    }
  }
}

// Unlike crypto.randomUUID, this also works on a page that is served over plain http.
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
