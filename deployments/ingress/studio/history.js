// The job list: queued, running and past jobs, newest first.

import { blob, json } from "./api.js";
import { $, element, reporting, say } from "./dom.js";
import { describe, showJob, unfinished } from "./viewer.js";

const PAGE = 16;
const cards = new Map(); // by job id: {job, item, button, thumb, state}
let pages = 1;

export function select(job) {
  record(job);
  for (const [id, card] of cards) card.button.ariaCurrent = id === job.id;
  $("result").scrollIntoView({ block: "nearest" });
  showJob(job, record);
}

export function forgetJobs() {
  cards.clear();
  $("jobs").replaceChildren();
  pages = 1;
}

export async function refreshJobs() {
  const known = new Set(cards.keys());
  let page = { has_more: true };
  for (let count = 0; count < pages && page.has_more; count++) {
    page = await json(`v1/videos?limit=${PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
    for (const job of page.data) {
      known.delete(job.id);
      record(job);
    }
  }
  for (const id of known) record({ id, status: "deleted" });
  $("older").hidden = !page.has_more;
  $("older").onclick = () => reporting("service-error", () => (pages++, refreshJobs()));
}

function record(job) {
  if (job.status === "deleted") {
    const card = cards.get(job.id);
    URL.revokeObjectURL(card?.thumb.firstChild?.src);
    card?.item.remove();
    cards.delete(job.id);
  } else {
    const card = cards.get(job.id) ?? add(job);
    if (job.status === "completed" && card.job?.status !== "completed") showThumbnail(card, job);
    card.job = job;
    card.state.textContent = describe(job);
  }
  const waiting = [...cards.values()].filter((card) => unfinished(card.job)).length;
  say("queue", waiting ? `${waiting} queued or running` : cards.size ? "" : "none yet");
}

function add(job) {
  const thumb = element("div", { className: "thumb" });
  const state = element("span", { className: "hint" });
  const caption = element("span", { className: "caption" }, job.prompt.slice(0, 200));
  const button = element("button", { type: "button", onclick: () => select(card.job) }, thumb, caption, state);
  const card = { item: element("li", { id: job.id }, button), button, thumb, state };
  $("jobs").insertBefore(card.item, [...$("jobs").children].find((item) => item.id < job.id)); // ids sort by age
  cards.set(job.id, card);
  return card;
}

async function showThumbnail(card, job) {
  const file = await blob(`v1/videos/${job.id}/content?variant=thumbnail`).catch(() => null);
  if (file) card.thumb.replaceChildren(element("img", { src: URL.createObjectURL(file), alt: "" }));
}
