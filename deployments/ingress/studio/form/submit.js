// Sends the draft as a job, once.

import { go } from "../address.js";
import { json, randomId } from "../api.js";
import { $, reporting } from "../dom.js";
import { parseJson, toJson } from "../json.js";
import { record } from "../results/jobs.js";
import { draft } from "./draft.js";
import { requestOf } from "./request.js";

const ACCEPT_S = 120; // the service decodes and stores the inputs before it answers

let sending = false;
let unanswered = null; // {draft, key}

export async function submit() {
  if (sending) return;
  sending = true;
  // Not `disabled`, which would drop the focus.
  Object.assign($("generate"), { ariaDisabled: "true", textContent: "Sending…" });
  await reporting("request-error", async () => {
    // A request whose answer was lost may have become a job. Sending its key again finds that job.
    if (unanswered?.draft !== toJson(draft)) unanswered = { draft: toJson(draft), key: randomId() };
    const { route, body } = await requestOf(parseJson(unanswered.draft));
    const headers = { "Idempotency-Key": unanswered.key };
    const job = await json(route.slice(1), { body, headers, silenceS: ACCEPT_S }).catch((error) => {
      if (!error.transient) unanswered = null;
      throw error;
    });
    unanswered = null;
    record(job);
    go({ job: job.id });
  });
  Object.assign($("generate"), { ariaDisabled: null, textContent: "Generate" });
  sending = false;
}
