// The served models, and what each can make.

import { json } from "./api.js";
import { same } from "./json.js";

// Within a mode, the inputs decide the task.
const MODES = {
  clip: { label: "Clip", route: "/v1/videos", tasks: ["t2v", "i2v", "flf2v", "keyframes"] },
  image: { label: "Image", route: "/v1/images/jobs", tasks: ["t2v", "i2i", "inpaint", "edit"] },
  redraw: { label: "Redraw", route: "/v1/videos", tasks: ["v2v"] },
  control: { label: "Control", route: "/v1/videos", tasks: ["control"] },
  extend: { label: "Extend", route: "/v1/videos/extensions", tasks: ["extend"] },
};

let entries = [];

// True if they have changed.
export async function refreshModels() {
  const before = entries;
  entries = (await json("v1/models")).data;
  return !same(before, entries);
}

export const models = () => entries.filter((entry) => entry.grid);
export const modelNamed = (name) => models().find((model) => model.id === name);
export const vlm = () => entries.find((entry) => entry.tasks.includes("chat"));

// Each has the model's `tasks` in it, and the `roles` of all their inputs.
export function modesOf(model) {
  const { first, last } = model.grid.num_frames;
  return Object.entries(MODES).flatMap(([name, mode]) => {
    const tasks = model.tasks.filter((task) => mode.tasks.includes(task));
    const roles = [...new Set(tasks.flatMap((task) => rolesOf(model, task)))];
    return tasks.length && (name === "image" ? first === 1 : last > 1)
      ? [{ ...mode, name, tasks, roles }]
      : [];
  });
}

const rolesOf = (model, task) => [...model.inputs[task].needs, ...model.inputs[task].takes];

// The task that the service will choose for these inputs, if any.
export function taskFor(model, mode, roles) {
  return mode.tasks.find((task) => {
    const all = rolesOf(model, task);
    const complete = model.inputs[task].needs.every((role) => roles.includes(role));
    return complete && roles.every((role) => all.includes(role)) && !roles.length === !all.length;
  });
}

export function modeOfJob(job) {
  if (job.kind === "image") return "image";
  if (job.route === MODES.extend.route) return "extend";
  return Object.keys(MODES).find((name) => MODES[name].tasks.includes(job.settings.task)) ?? "clip";
}

// A model whose mode `name` takes `role`: the first of `preferred` that does, or else any.
export function modelTaking(name, role, preferred) {
  const takes = (model) =>
    model && modesOf(model).some((mode) => mode.name === name && mode.roles.includes(role));
  return [...preferred.map(modelNamed), ...models()].find(takes);
}
