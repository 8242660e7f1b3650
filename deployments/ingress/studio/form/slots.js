// The places for a mode's pictures and videos. Each shows its input in the result's frame, as the model gets it.

import { $, button, element, redraw, reporting } from "../dom.js";
import { toJson } from "../json.js";
import { paintMask } from "./brush.js";
import { change, draft } from "./draft.js";
import { keepFile } from "./files.js";
import { planOf, ROLES } from "./plan.js";
import { isVideoRole, previewOf } from "./previews.js";
import { checkBytes } from "./request.js";

const MAX_KEYFRAMES = 32;
const LABELS = {
  video: "Video",
  control_video: "Control video",
  image: "First frame",
  keyframes: "Keyframe",
  last_image: "Last frame",
  mask: "Mask",
  reference_images: "Reference",
};

export const labelOf = (role, mode) => role === "image" && mode.name === "image" ? "Picture" : LABELS[role];

const isList = (role) => role === "keyframes" || role === "reference_images";

function room(role, { model, mode }) {
  if (role === "reference_images") {
    return Math.max(...mode.tasks.map((task) => model.inputs[task].max_references));
  }
  return role === "keyframes" ? MAX_KEYFRAMES : 1;
}

let shown = { inputs: null, version: 0 };

export function showSlots(plan) {
  // A slot's buttons refer to its input, so an equal input from Undo or Make again needs a new slot.
  if (shown.inputs !== draft.inputs) shown = { inputs: draft.inputs, version: shown.version + 1 };
  const roles = ROLES.filter((role) => plan.mode.roles.includes(role));
  const states = plan.previews.map(({ key, value, error }) => [key, !!value, !!error]);
  redraw(
    $("slots"),
    toJson([shown.version, plan.model.id, plan.mode.name, states, plan.size, fitOf(plan)]),
    () =>
      roles.flatMap((role) => {
        const own = plan.inputs.filter((input) => input.role === role);
        return [
          ...own.map((input) => filled(input, plan)),
          own.length < room(role, plan) && empty(role, plan),
        ];
      }),
  );
}

function fitOf({ model, task, fitted, usualFit }) {
  const fit = draft.extra.fit === "match" || !fitted ? "crop" : draft.fields.fit ?? usualFit;
  return fit === "stretch" && model.inputs[task]?.stretches === false ? "pad" : fit;
}

function slot(role, ...children) {
  const node = element("div", { className: "slot" }, ...children);
  node.dataset.role = role;
  return node;
}

function empty(role, plan) {
  const accept = isVideoRole(role) ? "video/*,.gif,.webp,.mkv,.ts" : "image/*,.heic";
  const input = element("input", { type: "file", className: "unseen", multiple: isList(role), accept });
  if (role === "mask" && plan.mode.name !== "image") input.accept += ",video/*";
  input.onchange = () => addFiles(role, [...input.files]).then(() => input.value = "");
  const label = element("label", { className: "add" }, `+ ${labelOf(role, plan.mode)}`, input);
  return slot(role, label, role === "mask" && brush(plan));
}

const underMask = (plan) => plan.inputs[0]?.role !== "mask" && plan.fitted ? plan.previews[0].value : null;

function brush(plan, mask = null) {
  const paint = async () => {
    const file = await paintMask(underMask(plan), mask);
    if (file) await addFiles("mask", [file]);
  };
  return underMask(plan) && button("Paint", paint, { ariaLabel: "Paint a mask" });
}

function filled(input, plan) {
  const { role, name } = input, label = labelOf(role, plan.mode);
  const { value, error } = plan.previews[plan.inputs.indexOf(input)];
  const remove = () => change({ inputs: draft.inputs.filter((other) => other !== input) });
  const length = value?.fps ? `, ${(value.frames / value.fps).toFixed(1)} s` : "";
  return slot(
    role,
    value
      ? frame(role, value, plan)
      : element("p", { className: error ? "error" : "hint" }, error?.message ?? "Reading…"),
    element("p", { className: "hint name", title: name }, element("b", {}, label), `${length}: ${name}`),
    role === "keyframes" && keyframeFields(input),
    element(
      "div",
      { className: "chips" },
      role === "mask" && brush(plan, value),
      button("Remove", remove, { ariaLabel: `Remove ${label}` }),
    ),
  );
}

function frame(role, value, plan) {
  const picture = (shown, className) => element("img", { src: shown.preview, alt: "", className });
  const under = role === "mask" && underMask(plan);
  const pictures = under ? [picture(under, ""), picture(value, "mask")] : [picture(value, "")];
  const ariaLabel = `${labelOf(role, plan.mode)}, as the model gets it`;
  const node = element("div", { className: `frame ${fitOf(plan)}`, role: "img", ariaLabel }, ...pictures);
  const [width, height] = role === "reference_images" || !plan.fitted
    ? [value.width, value.height]
    : plan.size;
  node.style.setProperty("--ratio", width / height);
  return node;
}

function keyframeFields(input) {
  const field = (name, label, limits) => {
    const oninput = (event) => change(void (input[name] = Number(event.target.value)));
    return element(
      "label",
      {},
      label,
      element("input", { type: "number", required: true, value: input[name], oninput, ...limits }),
    );
  };
  const fields = [
    field("frame", "At frame", { min: 0 }),
    field("strength", "Weight", { min: 0.001, max: 1, step: "any" }),
  ];
  return element("div", { className: "fields" }, ...fields);
}

export function withInput(inputs, input) {
  return [...inputs.filter((other) => isList(input.role) || other.role !== input.role), input];
}

// A file that the service refuses is taken out again, and what it replaced comes back.
export const addFiles = (role, files) =>
  reporting("input-error", async () => {
    for (const file of files) {
      const plan = planOf(draft), own = draft.inputs.filter((input) => input.role === role);
      if (!plan.mode.roles.includes(role)) {
        throw new Error(`${plan.mode.label} with ${plan.model.id} takes no such file.`);
      }
      if (isList(role) && own.length >= room(role, plan)) {
        throw new Error(`There is room for only ${own.length}.`);
      }
      checkBytes(plan.model, [file]);
      const halfway = Math.ceil((Math.max(0, ...own.map((input) => input.frame)) + plan.frames - 1) / 2);
      const place = role === "keyframes" ? { frame: halfway, strength: 1 } : {};
      const input = { role, name: file.name, source: await keepFile(file), ...place };
      change({ inputs: withInput(draft.inputs, input) });
      const preview = previewOf(input, plan.mode.name === "extend" ? "last" : "first");
      await preview.done;
      if (!preview.error) continue;
      change({
        inputs: draft.inputs.flatMap((other) => other !== input ? [other] : isList(role) ? [] : own),
      });
      throw new Error(`${file.name}: ${preview.error.message.replace(/^\w+: /, "")}`);
    }
  });
