// Draws the controls, and writes what the user enters to the draft.

import { $, element, setChildren } from "../dom.js";
import { toJson } from "../json.js";
import { chosenValue } from "./controls.js";
import { change, draft } from "./draft.js";

const EXACT = "exact";

const drawn = new Map(); // by name: {key, label, input, control}

export function showControls(controls, plan) {
  for (const place of ["basic", "exact", "advanced"]) {
    setChildren(
      $(place),
      controls.filter((control) => control.place === place).map((each) => show(each, plan)),
    );
  }
}

function show(control, plan) {
  const key = toJson({ ...control, usual: null });
  if (drawn.get(control.name)?.key !== key) drawn.set(control.name, { key, ...create(control) });
  const { label, input } = drawn.get(control.name), value = chosenValue(control, draft);
  input.oninput = () => enter(control, control.kind === "tick" ? input.checked : input.value, plan);
  if (control.kind === "tick") input.checked = value ?? control.usual;
  else if (control.kind === "choice") input.value = value ?? control.usual;
  // Leave alone what is being typed: a number input calls "1e" empty.
  else if (input.value !== (value ?? startsWith(control))) input.value = value ?? startsWith(control);
  // A default is a placeholder, so that only what the user entered is sent.
  input.placeholder = [control.usual ?? (control.kind === "seed" ? "random" : "auto")].flat().join(", ");
  if (control.name === "proportions") {
    input.options[0].text = plan.inputs.length ? "input's" : "usual";
    if (draft.fields.width || draft.fields.height) input.value = EXACT;
  }
  return label;
}

const startsWith = (control) => control.kind === "text" ? control.usual : "";

function create({ kind, name, label, limits, options }) {
  const shortened = (value) => value.replace(/(Discrete|Multistep)?Scheduler$/, "");
  const input = {
    number: () => element("input", { type: "number", ...limits }),
    seed: () =>
      element("input", { inputMode: "numeric", pattern: "[0-9]{1,19}", title: "A whole number from 0" }),
    list: () => element("input"),
    text: () => element("textarea", { rows: 2, maxLength: $("prompt").maxLength }),
    tick: () => element("input", { type: "checkbox" }),
    choice: () => element("select", {}, ...options.map((value) => new Option(shortened(value), value))),
  }[kind]();
  if (name === "proportions") input.append(element("option", { value: EXACT, hidden: true }, EXACT));
  return { input, label: element("label", {}, label, Object.assign(input, { name })) };
}

// Of two ways to say one thing, the one that was entered last holds.
function displacedBy(name, plan) {
  if (["proportions", "area", "resolution"].includes(name)) return ["width", "height"];
  if (plan.mode.name === "extend") return [];
  return { seconds: ["num_frames"], num_frames: ["seconds"] }[name] ?? [];
}

function enter(control, value, plan) {
  const typed = ["number", "seed", "list"].includes(control.kind);
  for (const name of displacedBy(control.name, plan)) delete draft.fields[name];
  if (value === (typed ? "" : control.usual)) delete draft.fields[control.name];
  else draft.fields[control.name] = value;
  change();
}
