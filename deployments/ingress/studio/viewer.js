// The result panel. It shows one job or image at a time.

import { blob, call, events, json } from "./api.js";
import { offerQuestion } from "./ask.js";
import { $, element, reporting, say } from "./dom.js";
import { showReport } from "./report.js";

const RECONNECT_MS = 1000;

let showing = new AbortController();

export const unfinished = (job) => job.status === "queued" || job.status === "in_progress";

export function describe(job) {
  if (job.status === "queued") return job.waiting_for ? `Waiting: ${job.waiting_for}` : "Queued";
  if (job.status === "in_progress") return job.stage === "vae_decode" ? "Decoding" : `Step ${job.step} of ${job.steps}`;
  return { completed: "Done", failed: "Failed", deleted: "Removed" }[job.status];
}

// Clears the panel, and aborts the requests that were filling it.
function open(title, status) {
  showing.abort();
  showing = new AbortController();
  URL.revokeObjectURL($("download").href);
  $("screen").replaceChildren();
  $("download").hidden = $("remove").hidden = $("progress").hidden = true;
  say("title", title);
  say("status", status);
  say("result-error", "");
  showReport({});
  offerQuestion(null);
  return showing.signal;
}

function offerRemoval(label, action) {
  Object.assign($("remove"), { textContent: label, hidden: false, onclick: () => reporting("result-error", action) });
}

function present(file, name, signal) {
  const src = URL.createObjectURL(file);
  const video = { src, controls: true, loop: true, autoplay: true, muted: true, playsInline: true };
  const still = file.type.startsWith("image/");
  $("screen").replaceChildren(still ? element("img", { src, alt: "The image" }) : element("video", video));
  Object.assign($("download"), { href: src, download: name, hidden: false });
  offerQuestion(file, signal);
}

// Calls `changed` with each new state of the job.
export function showJob(job, changed) {
  const signal = open(job.prompt, describe(job));
  const path = `v1/videos/${job.id}`;
  async function remove() {
    const running = unfinished(job);
    if (!running && !confirm("Delete this job and its files?")) return;
    await call(path, { method: "DELETE" });
    changed({ ...job, status: "deleted" });
    open("", running ? "Cancelled" : "Deleted");
  }
  function update(next) {
    job = next;
    changed(job);
    say("status", describe(job));
    say("result-error", job.error?.message);
    Object.assign($("progress"), { value: job.progress, hidden: !unfinished(job) });
    if (job.preview) $("screen").replaceChildren(element("img", { src: job.preview, alt: "A preview in false colours" }));
    offerRemoval(unfinished(job) ? "Cancel" : "Delete", remove);
    showReport(job);
  }
  return reporting("result-error", async () => {
    update(job);
    while (unfinished(job)) {
      try {
        for await (const event of events(`${path}/events`, { signal })) update(event);
      } catch (error) {
        if (signal.aborted || error.status < 500) throw error;
        say("status", "Reconnecting"); // the job outlives the connection
      }
      if (unfinished(job)) await new Promise((resume) => setTimeout(resume, RECONNECT_MS));
    }
    if (job.status === "completed") present(await blob(`${path}/content`, { signal }), `${job.id}.mp4`, signal);
  });
}

export async function showImage(body) {
  const signal = open(body.prompt, "Generating");
  offerRemoval("Cancel", () => open("", "Cancelled"));
  const answer = await json("v1/images/generations", { body, signal }).catch((error) => {
    if (!signal.aborted) open("", "");
    throw error;
  });
  const bytes = Uint8Array.from(atob(answer.data[0].b64_json), (character) => character.charCodeAt(0));
  $("remove").hidden = true;
  say("status", "Done");
  showReport(answer);
  present(new Blob([bytes], { type: "image/png" }), `seed-${answer.effective.seed}.png`, signal);
}
