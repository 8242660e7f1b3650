// A shell command, or a Python program, that makes a result again and saves it.

import { $, say } from "../dom.js";
import { toJson } from "../json.js";
import { apiKey } from "../key.js";
import { exactSettings, fileName } from "./result.js";

const METHODS = {
  "/v1/videos": "submit",
  "/v1/videos/edits": "edit_video",
  "/v1/videos/extensions": "extend",
};

const root = () => new URL(".", location.href).href.replace(/\/$/, "");
const bodyOf = (result) => ({ ...exactSettings(result), ...result.job.inputs });

// JSON leaves these characters as they are, but a terminal would act on them, or show the code out of order.
const plainJson = (value) =>
  toJson(value).replace(
    /[\x7f-\x9f\u2028\u2029\p{Bidi_Control}]/gu,
    (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export function asCurl(result) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const curl = `curl -sS${apiKey() ? ' -H "Authorization: Bearer $REELSERVE_API_KEY"' : ""}`;
  // The body goes on standard input, because a long prompt would exceed the limit of an argument.
  return [
    `{ job=$(printf %s ${quoted(plainJson(bodyOf(result)))} |`,
    `  ${curl} --fail-with-body --data-binary @- ${quoted(root() + result.job.route)}) ||`,
    `  { printf '%s\\n' "$job" >&2; false; }; } &&`,
    `url=${quoted(`${root()}/v1/videos/`)}$(printf %s "$job" | cut -d '"' -f 4) &&`,
    `${curl} --fail -o /dev/null "$url/events" &&`,
    `${curl} --fail -o ${quoted(fileName(result))} "$url/content"`,
  ].join("\n");
}

function python(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  if (typeof value !== "object") return plainJson(value);
  return `{${Object.entries(value).map(([name, item]) => `${python(name)}: ${python(item)}`).join(", ")}}`;
}

export function asPython(result) {
  const { job } = result, isImage = job.kind === "image";
  return [
    "from reelserve.client import Client\n",
    `with Client(${python(root())}) as client:${
      apiKey() ? "  # the key is read from REELSERVE_API_KEY" : ""
    }`,
    isImage ? "    outputs = client.images(" : `    job = client.${METHODS[job.route]}(`,
    ...Object.entries(bodyOf(result)).map(([name, value]) => `        ${name}=${python(value)},`),
    isImage ? "    )" : "    )\n    outputs = client.download(client.wait(job))",
    `    outputs[0].save(${python(fileName(result))})\n`,
  ].join("\n");
}

export async function showSnippet(text, job) {
  const inputs = Object.keys(job.inputs).length
    ? " It uses this job's inputs, so it works until the job is deleted."
    : "";
  $("snippet-text").textContent = text;
  say("snippet-note", "");
  $("snippet-close").onclick = () => $("snippet").close();
  $("snippet").showModal();
  // Browsers give the clipboard only to localhost and https pages.
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren($("snippet-text"));
  say("snippet-note", (copied ? "Copied." : "It is selected, ready to copy.") + inputs);
}
