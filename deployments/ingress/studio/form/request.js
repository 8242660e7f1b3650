// Builds the request that a draft stands for.

import { asSeed } from "../json.js";
import { chosenValue, controlsFor } from "./controls.js";
import { fileOf } from "./files.js";
import { planOf } from "./plan.js";
import { mediaOf } from "./previews.js";

const MIB = 2 ** 20;

// An item that is not a number is sent as text, so that the service's error can quote it.
const numbers = (text) =>
  text.split(/[\s,[\]]+/).filter(Boolean).map((item) => Number.isFinite(Number(item)) ? Number(item) : item);

export async function requestOf(draft) {
  // The size follows the first input, which may still be on its way.
  await Promise.all(planOf(draft).previews.map((preview) => preview.done));
  const plan = planOf(draft);
  const body = { model: plan.model.id, prompt: draft.prompt, ...settings(plan, draft), ...draft.extra };
  checkBytes(
    plan.model,
    plan.inputs.filter((input) => input.source.file).map((input) => fileOf(input.source)),
  );
  for (const { role, source, frame, strength } of plan.inputs) {
    const media = await mediaOf(source);
    if (role === "keyframes") (body[role] ??= []).push({ image: media, frame, strength });
    else if (role === "reference_images") (body[role] ??= []).push(media);
    else body[role] = media;
  }
  return { route: draft.kept?.route ?? plan.mode.route, body };
}

function settings(plan, draft) {
  const fields = {}, controls = controlsFor(plan, draft);
  for (const control of controls) {
    const { name, kind } = control, value = chosenValue(control, draft);
    if (name === "fit" || name === "seconds" && plan.mode.name === "extend") fields[name] = control.usual;
    if (value === undefined || ["proportions", "area", "resolution"].includes(name)) continue;
    if (name.startsWith("lora:")) fields.lora = loras(controls, draft);
    else fields[name] = ({ number: Number, seed: asSeed, list: numbers }[kind] ?? ((same) => same))(value);
  }
  if (!draft.kept && (plan.mode.name !== "extend" || fields.width || fields.height)) {
    [fields.width, fields.height] = plan.size;
  }
  if (plan.mode.name === "redraw") fields.fps = plan.fps;
  return fields;
}

// Sent LoRAs replace all of the model's default ones, so those that the user left alone are sent too.
function loras(controls, draft) {
  const scales = controls.filter((control) => control.name.startsWith("lora:"))
    .map((
      control,
    ) => [control.name.slice("lora:".length), Number(draft.fields[control.name] ?? control.usual)]);
  return Object.fromEntries(scales.filter(([, scale]) => scale));
}

export function checkBytes(model, files) {
  const most = Math.floor(model.limits.body_bytes * 3 / 4 / MIB) - 1; // base64 adds a third
  if (files.reduce((sum, file) => sum + file.size, 0) > most * MIB) {
    throw new Error(`A request's files can have ${most} MiB together.`);
  }
}
