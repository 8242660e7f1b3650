// The request form: keeps it in step with the draft and the served models.

import { $, button, element, redraw, say } from "../dom.js";
import { toJson } from "../json.js";
import { models } from "../models.js";
import { asText } from "../words.js";
import { chosenValue, controlsFor } from "./controls.js";
import { blank, change, draft, onDraftChange } from "./draft.js";
import { showControls } from "./fields.js";
import { planOf } from "./plan.js";
import { isVideoRole, onPreview } from "./previews.js";
import { addFiles, labelOf, showSlots } from "./slots.js";
import { submit } from "./submit.js";
import { forgetReplaced, replaceDraft } from "./undo.js";

export function showForm() {
  if (!models().length) return;
  const plan = planOf(draft), controls = controlsFor(plan, draft), { model } = plan;
  redraw(
    $("model"),
    toJson(models().map((each) => each.id)),
    () => models().map((each) => new Option(each.id)),
  );
  $("model").value = model.id;
  const gone = draft.model && draft.model !== model.id;
  say("model-note", gone ? `${draft.model} is no longer served.` : model.reason);
  showModes(plan);
  $("prompt").maxLength = model.limits.prompt_characters;
  if ($("prompt").value !== draft.prompt) $("prompt").value = draft.prompt;
  redraw(
    $("examples"),
    model.id,
    () => model.examples.map((prompt) => button(prompt, () => useExample(prompt, model.examples))),
  );
  showSlots(plan);
  showControls(controls, plan);
  say("summary", summary(plan));
  showExtra();
  say("unused", unused(plan, controls));
}

// These belong to the job that they came with, and would be wrong for another model or mode.
const withoutExtra = () => ({ extra: {}, kept: null });

function showModes({ modes, mode }) {
  const radio = ({ name, label }) => {
    const onchange = () => change({ mode: name, ...withoutExtra() });
    return element(
      "label",
      {},
      element("input", { type: "radio", name: "mode", value: name, className: "unseen", onchange }),
      label,
    );
  };
  redraw($("modes"), modes.map((each) => each.name).join(), () => modes.map(radio));
  $("modes").hidden = modes.length < 2;
  for (const input of $("modes").querySelectorAll("input")) input.checked = input.value === mode.name;
}

function summary({ mode, size, frames, fps }) {
  const rate = `${Number(fps.toFixed(2))} fps`;
  if (mode.name === "image") return size.join("×");
  if (mode.name === "extend") return `${size.join("×")} at ${rate}`;
  return `${size.join("×")}, ${frames} frames at ${rate}: ${(frames / fps).toFixed(1)} s`;
}

function showExtra() {
  const chip = (text, remove) => button(`${text} ×`, () => change(remove()), { ariaLabel: `Remove ${text}` });
  const without = (...names) =>
    Object.fromEntries(Object.entries(draft.extra).filter(([name]) => !names.includes(name)));
  const shown = draft.kept ? without("size", "fit") : draft.extra;
  redraw($("extra"), toJson([draft.extra, draft.kept]), () => [
    draft.kept && chip("the job's size", () => ({ kept: null, extra: without("size", "fit") })),
    ...Object.entries(shown).map(([name, value]) =>
      chip(`${name}: ${asText(value)}`, () => ({ extra: without(name) }))
    ),
  ]);
}

function unused({ mode, inputs }, controls) {
  const used = controls.filter((control) => chosenValue(control, draft) !== undefined).map((control) =>
    control.name
  );
  const names = new Set([
    ...draft.inputs.filter((input) => !inputs.includes(input)).map((input) =>
      labelOf(input.role, mode).toLowerCase()
    ),
    ...Object.keys(draft.fields).filter((name) => !used.includes(name)),
  ]);
  return names.size ? `Kept, but not used here: ${[...names].join(", ")}.` : "";
}

function useExample(prompt, examples) {
  if (!draft.prompt.trim() || examples.includes(draft.prompt)) change({ prompt });
  else replaceDraft({ prompt }, "The example has replaced your prompt.");
}

function drop(event) {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  if ($("work").hidden) return;
  const suits = (role) => isVideoRole(role) === files[0].type.startsWith("video/");
  addFiles(event.target.closest(".slot")?.dataset.role ?? planOf(draft).mode.roles.find(suits), files);
}

export function startForm() {
  onDraftChange(showForm);
  onPreview(showForm);
  $("model").onchange = () => change({ model: $("model").value, ...withoutExtra() });
  $("prompt").oninput = () => change({ prompt: $("prompt").value });
  $("clear").onclick = () =>
    replaceDraft({ ...blank(), model: draft.model, mode: draft.mode }, "The form is cleared.");
  document.ondragover = (event) =>
    void (event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.ondrop = drop;
  // On localhost the first click of a double click is answered before the second comes.
  $("generate").onclick = (event) => event.detail < 2;
  $("request").onkeydown = (event) => {
    if (event.key !== "Enter") return;
    if (event.repeat && event.target.tagName !== "TEXTAREA") event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    if (!event.repeat) $("request").requestSubmit();
  };
  $("request").addEventListener(
    "invalid",
    (event) => event.target.closest("details")?.setAttribute("open", ""),
    true,
  );
  $("request").onsubmit = (event) => {
    event.preventDefault();
    forgetReplaced();
    submit();
  };
}
