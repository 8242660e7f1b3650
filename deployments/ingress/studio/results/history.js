// The history: queued, running and past clips and images, newest first, with a filter.

import { address, link } from "../address.js";
import { $, element, reporting, say, setChildren } from "../dom.js";
import { describe, unfinished } from "../words.js";
import { allJobs, listing, loadOlder } from "./jobs.js";
import { resultOf } from "./result.js";
import { showThumbnail } from "./screen.js";

const SEARCHED = 500; // a filter loads this many by itself; "Show older" goes further
const KINDS = {
  all: () => true,
  clips: (job) => job.kind === "clip",
  images: (job) => job.kind === "image",
  unfinished,
  failed: (job) => job.status === "failed",
};

let cards = new Map(); // by job id
let loading = false;

const filtering = () => !!$("filter").value.trim() || $("filter-kind").value !== "all";

const searchesOn = () => filtering() && listing.hasMore && allJobs().length < SEARCHED;

async function search() {
  while (searchesOn()) await loadOlder();
}

function matches(job) {
  const text = [job.prompt, job.revised_prompt, job.model, job.seed, job.size, job.id].join(" ")
    .toLowerCase();
  return KINDS[$("filter-kind").value](job) &&
    $("filter").value.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

export function showHistory() {
  const jobs = allJobs(), shown = jobs.filter(matches), now = address();
  cards = new Map(jobs.map((job) => [job.id, cards.get(job.id)]));
  setChildren($("jobs"), shown.map((job) => card(job, now)));
  const waiting = jobs.filter(unfinished).length;
  say("queue", waiting ? `${waiting} queued or running` : listing.loaded && !jobs.length && "none yet");
  say("found", filtering() && `${shown.length} of ${listing.hasMore ? "the latest " : ""}${jobs.length}`);
  $("older").hidden = !listing.hasMore;
  document.title = `${waiting ? `(${waiting}) ` : ""}reelserve studio`;
  if (searchesOn()) load(search);
}

function card(job, now) {
  if (!cards.get(job.id)) {
    const thumb = element("div", { className: "thumb" }), state = element("span", { className: "hint" });
    const anchor = element(
      "a",
      {},
      thumb,
      element("span", { className: "caption" }, job.prompt.slice(0, 200)),
      state,
    );
    cards.set(job.id, {
      item: element("li", { id: job.id }, anchor),
      anchor,
      thumb,
      state,
      hasThumbnail: false,
    });
  }
  const own = cards.get(job.id), done = job.status === "completed";
  if (done && !own.hasThumbnail) own.hasThumbnail = !!showThumbnail(own.thumb, resultOf(job));
  own.thumb.style.setProperty("--progress", `${unfinished(job) ? job.progress : 0}%`);
  const what = [
    job.kind === "image" ? "Image" : `${Number(job.seconds).toFixed(1)} s`,
    job.size.replace("x", "×"),
    job.n > 1 && `${job.n} results`,
  ];
  own.state.textContent = done ? what.filter(Boolean).join(" · ") : describe(job);
  own.item.className = job.status;
  own.anchor.href = link(now.with === undefined ? { job: job.id } : { ...now, with: job.id });
  own.anchor.ariaCurrent = String(job.id === now.job || job.id === now.with);
  return own.item;
}

async function load(more) {
  if (loading) return;
  loading = true;
  await reporting("history-error", more);
  loading = false;
}

export function startHistory() {
  $("filter").oninput = $("filter-kind").oninput = showHistory;
  $("older").onclick = () =>
    load(async () => {
      const last = $("jobs").lastElementChild;
      await loadOlder();
      (last?.nextElementSibling ?? last)?.querySelector("a").focus(); // the button may have gone
    });
}
