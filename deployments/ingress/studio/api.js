// HTTP calls to the service. Media is fetched here too, because a src attribute cannot send the API key.

const KEY = "reelserve-key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
};

export async function call(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  if (/[^\x20-\x7e]/.test(key.get() ?? "")) throw new Error("An API key has only plain characters.");
  const headers = { "Content-Type": "application/json" };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch(lost);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The service answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const json = async (path, options) => (await call(path, options)).json();
export const blob = async (path, options) => (await call(path, options)).blob();

// Yields the parsed JSON of each server-sent event.
export async function* events(path, options) {
  const reader = (await call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function lost(error) {
  throw error.name === "AbortError" ? error : new Error("The service cannot be reached. Is it still running?");
}

export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const header = key.get() ? ' -H "Authorization: Bearer $REELSERVE_API_KEY"' : "";
  // Send the body on standard input: with an image it would exceed the length limit of an argument.
  const curl = `curl ${quoted(new URL(path, location).href)}${header} --json @-`;
  return `printf %s ${quoted(JSON.stringify(body))} |\n  ${curl}`;
}
