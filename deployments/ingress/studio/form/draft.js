// What the user has put into the form. It lasts as long as the tab, through reloads and changes of model.

import { parseJson, toJson } from "../json.js";
import { forgetFiles, loadFiles } from "./files.js";

const NAME = "reelserve-draft";

export const blank = () => ({
  model: null,
  mode: "clip",
  prompt: "",
  fields: {}, // by the name of its control, each value that differs from the model's default
  inputs: [], // {role, name, source}, where a source is a result's id or {file}; a keyframe adds frame and strength
  extra: {}, // a reused job's settings that have no control
  kept: null, // {route, width, height} of a reused job whose size the service derived
});

export const draft = { ...blank(), ...parseJson(sessionStorage.getItem(NAME) ?? "{}") };

let listener = () => {};
let forgotten = false;

export const onDraftChange = (callback) => listener = callback;

export function change(parts = {}) {
  Object.assign(draft, parts);
  if (!forgotten) sessionStorage.setItem(NAME, toJson(draft));
  listener();
}

export const loadDraft = () => loadFiles(draft.inputs.map((input) => input.source.file).filter(Boolean));

export function forgetDraft() {
  forgotten = true;
  return forgetFiles();
}
