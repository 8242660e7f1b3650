// Builds the form controls for one entry of /v1/models, showing only the settings that the model accepts.

import { element } from "./dom.js";

const SCALES = {
  guidance_scale: "Guidance",
  guidance_scale_2: "Second expert's guidance",
  true_cfg_scale: "True CFG",
  audio_guidance_scale: "Sound guidance",
  flow_shift: "Flow shift",
};

const SCHEDULES = { timesteps: "Timesteps", sigmas: "Sigmas" };

const shortened = (value) => String(value).replace(/(Discrete|Multistep)?Scheduler$/, "");

export const makesStills = (model) => model.grid.num_frames.last === 1;

export function controlsFor(model, withVlm) {
  const { defaults, grid, limits } = model;
  const field = (name, label, tag, properties = {}, ...children) =>
    element("label", {}, label, element(tag, { name, ...properties }, ...children));
  // Show a default as a placeholder, so that only values that the user entered are sent.
  const number = (name, label, min, max, step = "any", placeholder = defaults[name] ?? "auto") =>
    field(name, label, "input", { type: "number", min, max, step, placeholder });
  const choice = (name, label, values, usual = defaults[name] ?? values[0]) =>
    values.length > 1 &&
    field(name, label, "select", {}, ...values.map((v) => new Option(shortened(v), v, v === usual, v === usual)));
  const onGrid = (name, label) => {
    const { first, step, last } = grid[name];
    const values = Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, k) => first + k * step);
    return choice(name, label, values);
  };
  const tick = (name, label, on) => field(name, label, "input", { type: "checkbox", defaultChecked: !!on });
  const scale = (name) => model.settings.includes(name) && number(name, SCALES[name], 0, 100);
  const schedule = (name) =>
    model.settings.includes(name) &&
    field(name, SCHEDULES[name], "input", { placeholder: defaults[name]?.join(", ") ?? "auto" });
  const sizes = Object.keys(model.resolutions ?? {});
  const usualSize = sizes.find((name) => model.resolutions[name][0] === defaults.width);

  const basic = [
    ...(sizes.length
      ? [choice("resolution", "Size", sizes, usualSize)]
      : [onGrid("width", "Width"), onGrid("height", "Height")]),
    onGrid("num_frames", "Frames"),
    number("steps", "Steps", 1, limits.steps, 1),
    scale("guidance_scale"),
    number("seed", "Seed", 0, Number.MAX_SAFE_INTEGER, 1, defaults.seed ?? "random"),
  ];
  const advanced = [
    model.settings.includes("negative_prompt") &&
      field("negative_prompt", "Negative prompt", "textarea", { rows: 2, defaultValue: defaults.negative_prompt ?? "" }),
    grid.num_frames.first !== grid.num_frames.last && number("fps", "Frames a second", 0.1, 240),
    ...Object.keys(SCALES).slice(1).map(scale),
    choice("scheduler", "Scheduler", model.schedulers),
    ...Object.keys(SCHEDULES).map(schedule),
    choice("acceleration", "Acceleration", model.accelerations),
    ...model.loras.map((name) => number(`lora:${name}`, `LoRA ${name}`, -10, 10, "any", defaults.lora?.[name] ?? "off")),
    withVlm && number("best_of", "Best of (the VLM picks)", 1, limits.best_of, 1, defaults.best_of ?? 1),
    withVlm && tick("enhance_prompt", "Let the VLM rewrite the prompt", defaults.enhance_prompt),
    model.audio && tick("audio", "Sound", defaults.audio ?? true),
  ];
  return { basic: basic.filter(Boolean), advanced: advanced.filter(Boolean) };
}

// The request fields for the controls that the user has changed.
export function changedFields(form, defaults) {
  const fields = {};
  for (const control of form.querySelectorAll(".fields [name]")) {
    const { name, type, value } = control;
    if (type === "checkbox") {
      if (control.checked !== control.defaultChecked) fields[name] = control.checked;
    } else if (control.options ? control.selectedOptions[0].defaultSelected : value === control.defaultValue) {
      continue;
    } else if (name in SCHEDULES) {
      // An item that is not a number is sent as text, so that the service's error can quote it.
      const items = value.split(/[\s,[\]]+/).filter(Boolean);
      if (items.length) fields[name] = items.map((item) => (Number.isFinite(Number(item)) ? Number(item) : item));
    } else if (name.startsWith("lora:")) {
      fields.lora = { ...defaults.lora, ...fields.lora, [name.slice(5)]: Number(value) };
    } else {
      fields[name] = type === "textarea" || Number.isNaN(Number(value)) ? value : Number(value);
    }
  }
  return fields;
}
