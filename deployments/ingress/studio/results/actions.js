// What can be done with a result: start from it, copy it as code, compare it, or remove it.

import { address, go } from "../address.js";
import { blob, json } from "../api.js";
import { $, button, redraw, reporting } from "../dom.js";
import { blank, draft } from "../form/draft.js";
import { keepFile } from "../form/files.js";
import { draftOf } from "../form/reuse.js";
import { onGrid } from "../form/size.js";
import { withInput } from "../form/slots.js";
import { submit } from "../form/submit.js";
import { replaceDraft } from "../form/undo.js";
import { toJson } from "../json.js";
import { modelNamed, models, modelTaking } from "../models.js";
import { unfinished } from "../words.js";
import { allJobs, jobWithId, pathOf, record, remove } from "./jobs.js";
import { contentPath, exactSettings } from "./result.js";
import { asCurl, asPython, showSnippet } from "./snippets.js";

const REMOVE_S = 60; // the service removes the files from its storage before it answers

// Each takes the result as the input `role` of `mode`. One that `joins` keeps the rest of the form.
const USES = [
  { label: "Edit", kind: "image", mode: "image", role: "image" },
  { label: "Edit", kind: "clip", mode: "redraw", role: "video" },
  { label: "Animate", kind: "image", mode: "clip", role: "image" },
  { label: "Extend", kind: "clip", mode: "extend", role: "video" },
  { label: "Use as first frame", mode: "clip", role: "image", joins: true },
  { label: "Use as last frame", mode: "clip", role: "last_image", joins: true },
];

const action = (label, run, properties = {}) =>
  button(label, (event) => event.detail > 1 || reporting("result-error", run), properties);

export function showActions(result) {
  const { job, report } = result ?? {};
  const key = toJson([
    job?.id,
    job && unfinished(job),
    result?.index,
    result?.seed,
    models().map((model) => model.id),
  ]);
  const offered = (use) =>
    report && (use.kind ?? job.kind) === job.kind && modelTaking(use.mode, use.role, []);
  redraw($("reuse"), key, () =>
    job
      ? [
        action("Make again", () => makeAgain(result), {
          title: "Puts its settings and inputs into the form",
        }),
        action("Vary the seed", () => vary(result), { title: "Generates it with a new seed" }),
        ...USES.filter(offered).map((use) =>
          action(use.label, () => startFrom(result, use), { title: hint(use, job) })
        ),
      ]
      : []);
  redraw($("share"), key, () =>
    job
      ? [
        action("Copy as curl", () => showSnippet(asCurl(result), job)),
        action("Copy as Python", () => showSnippet(asPython(result), job)),
        report && action("Compare", () => go({ ...address(), with: "" })),
      ]
      : []);
  redraw(
    $("removal"),
    key,
    () => [
      job && (unfinished(job) ? action("Cancel", () => cancel(job)) : action("Delete", () => erase(job))),
    ],
  );
}

const hint = (use, job) => use.joins && job.kind === "clip" ? "Takes this clip's last frame" : "";

function toForm(next, note) {
  replaceDraft(next, note);
  $("prompt").focus({ preventScroll: true });
  $("request").scrollIntoView({ block: "start" });
}

async function makeAgain(result) {
  const settings = result.lost || result.index ? exactSettings(result) : result.job.settings;
  toForm(await draftOf(result.job, settings), "The form has that result's settings and inputs.");
}

async function vary({ job }) {
  const { seed: _seed, noise_seed: _noise, ...settings } = job.settings;
  // Without a seed, the noise would be the configured one every time.
  const { seed, noise_seed } = modelNamed(job.model)?.defaults ?? {};
  if ((seed ?? noise_seed) !== undefined) settings.seed = Math.floor(Math.random() * 2 ** 31);
  replaceDraft(await draftOf(job, settings), "The form has that result's settings, with a new seed.");
  if ($("request").reportValidity()) await submit();
}

async function startFrom(result, { mode, role, joins = false }) {
  const { job, index, report } = result;
  const model = modelTaking(mode, role, joins ? [draft.model, job.model] : [job.model, draft.model]);
  const variant = job.kind === "clip" && role !== "video" ? "last_frame" : undefined;
  // A request can name only a job's chosen clips by id.
  const source = result.lost
    ? await keepFile(await blob(contentPath(result, variant)))
    : { id: job.id, index, variant };
  const start = joins
    ? draft
    : { ...blank(), prompt: report.effective.prompt, fields: inherited(result, model, mode) };
  const inputs = withInput(start.inputs, { role, name: job.prompt.slice(0, 80), source });
  toForm(
    { ...start, model: model.id, mode, inputs, extra: {}, kept: null },
    "The result is now an input of the form.",
  );
}

// The settings that give a result its look, if the same model goes on with it.
function inherited({ job, report }, model, mode) {
  if (model.id !== job.model) return {};
  const { lora = {}, steps, guidance_scale, negative_prompt, timesteps, sigmas } = job.settings;
  const look = { steps: timesteps || sigmas ? undefined : steps, guidance_scale, negative_prompt };
  const own = [
    ...Object.entries(look).filter(([name, value]) =>
      value !== undefined && value !== (model.defaults[name] ?? "")
    ),
    ...Object.entries(lora).map(([name, scale]) => [`lora:${name}`, scale]),
  ];
  const { frames } = report.effective;
  if (mode === "redraw" && onGrid(model.grid.num_frames, frames)) own.push(["num_frames", frames]);
  return Object.fromEntries(own.map(([name, value]) => [name, String(value)]));
}

// The page may be behind the service, so the service itself refuses to cancel a job that has ended.
async function cancel(job) {
  try {
    await removeJob(job, "?only_unfinished=true", "Cancelled");
  } catch (error) {
    if (error.status !== 409) throw error;
    record(await json(pathOf(job.id), { silenceS: REMOVE_S }));
    throw new Error(`It had already ${jobWithId(job.id).status}, so it is kept.`);
  }
}

const erase = (job) => confirm("Delete this result and its files?") && removeJob(job, "", "Deleted");

async function removeJob(job, query, done) {
  await json(pathOf(job.id) + query, { method: "DELETE", silenceS: REMOVE_S }).catch((error) => {
    if (error.status !== 404) throw error;
  });
  remove(job.id, done);
  const cards = allJobs().map((other) => $(other.id)).filter(Boolean);
  const next = cards.find((card) => card.id < job.id) ?? cards.at(-1);
  (next?.querySelector("a") ?? $("prompt")).focus({ preventScroll: true });
}
