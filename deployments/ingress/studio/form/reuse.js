// Turns a job back into a draft.

import { same } from "../json.js";
import { modelNamed, modeOfJob, taskFor } from "../models.js";
import { controlsFor } from "./controls.js";
import { blank } from "./draft.js";
import { planOf } from "./plan.js";
import { AREAS, namedSizes, PROPORTIONS } from "./size.js";

// The default of one depends on whether another is sent, so each group is left out or sent as a whole.
const GROUPS = [
  ["guidance_scale", "guidance_scale_2"],
  ["steps", "timesteps", "sigmas", "scheduler"],
  ["output_format", "crf"],
  ["seed", "noise_seed"],
];
const NO_EFFECT = {
  acceleration: "exact",
  step_dump: false,
  two_stage: false,
  audio: false,
  negative_prompt: "",
};

export async function draftOf(job, { model, prompt, task, lora = {}, ...settings }) {
  if (!modelNamed(model)) throw new Error(`The model ${model} is no longer served.`);
  const draft = { ...blank(), model, prompt, mode: modeOfJob(job), inputs: inputsOf(job) };
  await Promise.all(planOf(draft).previews.map((preview) => preview.done));
  const { model: served, mode, inputs } = planOf(draft);
  const inferred = taskFor(served, mode, inputs.map((input) => input.role));
  // A model that can continue only from one frame has its extensions stored as i2v.
  if (task !== inferred && !(inferred === "extend" && served.inputs.extend.overlap === 1)) {
    draft.extra.task = task;
  }
  if (settings.fit === "match") draft.extra.fit = "match";
  if (!settings.width && mode.name !== "extend") {
    const [width, height] = job.size.split("x").map(Number);
    draft.kept = { route: job.route, width, height };
  }
  if (planOf(draft).fitted) settings.fit ??= "stretch";
  for (const name of Object.keys({ ...served.defaults.lora, ...lora })) {
    settings[`lora:${name}`] = lora[name] ?? 0;
  }
  delete settings.resolution; // its width and height are there too
  chooseSize(draft, settings);
  fill(draft, settings);
  return draft;
}

function inputsOf(job) {
  const name = "as in the job";
  return Object.entries(job.inputs).flatMap(([role, entries]) =>
    [entries].flat().map(({ image, ...rest }) =>
      image ? { role, name, source: image, ...rest } : { role, name, source: rest }
    )
  );
}

// Prefers proportions to exact values, since those also suit another model or another picture.
function chooseSize(draft, settings) {
  if (!settings.width || draft.mode === "extend") return;
  const named = namedSizes(modelNamed(draft.model)).map((resolution) => ({ resolution }));
  const areas = [{}, ...Object.keys(AREAS).map((area) => ({ area }))];
  const shaped = areas.flatMap((
    area,
  ) => [area, ...PROPORTIONS.map((proportions) => ({ proportions, ...area }))]);
  const fields = (named.length ? [{}, ...named] : shaped)
    .find((fields) => same(planOf({ ...draft, fields }).size, [settings.width, settings.height]));
  if (!fields) return;
  draft.fields = fields;
  delete settings.width;
  delete settings.height;
}

// Leaves out what equals the model's default, so that another model can use its own.
function fill(draft, settings) {
  const plan = planOf(draft), controls = controlsFor(plan, draft);
  const controlOf = (name) => controls.find((control) => control.name === name);
  const usual = (name) => controlOf(name)?.usual ?? plan.model.defaults[name] ?? NO_EFFECT[name];
  const isUsual = (name) =>
    same(settings[name] ?? (name === "scheduler" ? usual(name) : undefined), usual(name));
  // These depend on other settings or on the input, so a value that looks usual may not be.
  const varies = (name) =>
    name in (plan.model.inputs[plan.task]?.defaults ?? {}) || name === "seconds" ||
    ["width", "height"].includes(name) ||
    ["num_frames", "fps"].includes(name) && !!plan.previews[0]?.value?.fps;
  for (const [name, value] of Object.entries(settings)) {
    const group = GROUPS.find((names) => names.includes(name)) ?? [name];
    if (!group.some(varies) && group.every(isUsual)) continue;
    const control = controlOf(name);
    if (name.startsWith("lora:") && !control) {
      throw new Error(`The LoRA ${name.slice(5)} is no longer served.`);
    }
    if (!control || control.options?.includes(value) === false) draft.extra[name] = value;
    else draft.fields[name] = control.kind === "tick" ? value : [value].flat().join(", ");
  }
}
