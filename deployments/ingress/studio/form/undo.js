// Replaces the draft, and offers each earlier one back.

import { $, say } from "../dom.js";
import { change, draft } from "./draft.js";

const replaced = []; // {before, note}, oldest first

function show() {
  say("replaced-note", replaced.at(-1)?.note);
  $("replaced").hidden = !replaced.length;
}

export function replaceDraft(next, note) {
  replaced.push({ before: structuredClone(draft), note });
  change(next);
  for (const id of ["request-error", "input-error"]) say(id, "");
  show();
}

export function forgetReplaced() {
  replaced.length = 0;
  show();
}

$("undo").onclick = () => {
  change(replaced.pop().before);
  show();
  if (!replaced.length) $("prompt").focus();
};
