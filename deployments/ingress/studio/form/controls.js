// Lists the settings that a plan's model and mode accept. The form draws this list, and sends only what is in it.
//
// A control has a `kind`, a `place` in the form, and the `usual` value that applies while it is left alone.

import { vlm } from "../models.js";
import { FITS } from "./plan.js";
import { AREAS, namedSizes, PROPORTIONS } from "./size.js";

const SCALES = {
  guidance_scale_2: "Second expert's guidance",
  true_cfg_scale: "True CFG",
  audio_guidance_scale: "Sound guidance",
  flow_shift: "Flow shift",
};
const SCHEDULES = { timesteps: "Timesteps", sigmas: "Sigmas" };
const MAX_N = 16;

const rounded = (value) => Number(value.toFixed(2));

export function controlsFor(plan, draft) {
  const { model, mode, defaults } = plan, { grid, limits } = model;
  const moves = mode.name !== "image", extending = mode.name === "extend";
  const has = (name) => model.settings.includes(name);
  const control = (kind, name, label, usual, more = {}) => ({ kind, name, label, usual, ...more });
  const number = (name, label, min, max, step = undefined, usual = defaults[name]) =>
    control("number", name, label, usual, { limits: { min, max, step: step ?? "any" } });
  const onGrid = (name, label, usual) =>
    number(name, label, grid[name].first, grid[name].last, grid[name].step, usual);
  const choice = (name, label, options, usual = defaults[name] ?? options[0]) =>
    options.length > 1 && control("choice", name, label, usual, { options });
  const tick = (name, label, usual = false) => control("tick", name, label, defaults[name] ?? usual);

  const named = namedSizes(model), sized = !extending && !draft.kept;
  const strength = model.inputs[plan.task]?.strength;
  const places = {
    basic: [
      sized && !named.length && choice("proportions", "Proportions", ["auto", ...PROPORTIONS]),
      sized && !named.length && choice("area", "Size", Object.keys(AREAS), "usual"),
      sized && named.length && choice("resolution", "Size", ["auto", ...named], "auto"),
      (plan.freeLength || extending) &&
      number(
        "seconds",
        extending ? "Add seconds" : "Seconds",
        0.01,
        3600,
        "any",
        rounded(plan.frames / plan.fps),
      ),
      plan.fitted && draft.extra.fit !== "match" && choice("fit", "Fit", FITS, plan.usualFit),
      strength && number("strength", "Strength", 0.001, 1, "any", defaults.strength ?? strength),
      number("steps", "Steps", 1, limits.steps, 1),
      has("guidance_scale") && number("guidance_scale", "Guidance", 0, 100),
      control("seed", "seed", "Seed", defaults.seed),
    ],
    exact: [
      plan.freeSize && onGrid("width", "Width", plan.automatic[0]),
      plan.freeSize && onGrid("height", "Height", plan.automatic[1]),
      plan.freeLength && onGrid("num_frames", extending ? "Frames a part" : "Frames", plan.frames),
      moves && number("fps", "Frames a second", 0.1, 240, "any", rounded(plan.usualFps)),
    ],
    advanced: [
      has("negative_prompt") &&
      control("text", "negative_prompt", "Negative prompt", defaults.negative_prompt ?? ""),
      ...Object.keys(SCALES).filter(has).map((name) => number(name, SCALES[name], 0, 100)),
      choice("scheduler", "Scheduler", model.schedulers),
      ...Object.keys(SCHEDULES).filter(has).map((name) =>
        control("list", name, SCHEDULES[name], defaults[name])
      ),
      choice("acceleration", "Acceleration", model.accelerations),
      ...model.loras.map((name) =>
        number(`lora:${name}`, `LoRA ${name}`, -10, 10, "any", defaults.lora?.[name] ?? 0)
      ),
      moves
        ? choice("output_format", "Format", ["mp4", "webm", "gif", "webp"])
        : choice("output_format", "Format", ["png", "jpeg", "webp"], "png"),
      choice("priority", "Priority", ["low", "normal", "high"], "normal"),
      number("n", "How many", 1, MAX_N, 1, 1),
      vlm() && number("best_of", "Best of (the VLM picks)", 1, limits.best_of, 1, defaults.best_of ?? 1),
      vlm() && tick("enhance_prompt", "Let the VLM rewrite the prompt"),
      has("two_stage") && tick("two_stage", "Two stages: small first, then refined"),
      moves && (model.audio || extending) && tick("audio", "Sound", true),
    ],
  };
  return Object.entries(places).flatMap(([place, list]) =>
    list.filter(Boolean).map((each) => ({ ...each, place }))
  );
}

// The draft's value for a control, unless it was chosen for another model and this one lacks it.
export function chosenValue(control, draft) {
  const value = draft.fields[control.name];
  return control.options && !control.options.includes(value) ? undefined : value;
}
