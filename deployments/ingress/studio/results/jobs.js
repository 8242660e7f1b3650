// The jobs that the page knows of: the newest, the older pages that were asked for, and any that was opened.

import { events, json, pause, persist } from "../api.js";
import { unfinished } from "../words.js";

const PAGE = 24;
const OLDER_PAGE = 96;
const STREAM_SILENCE_S = 40; // the service sends a keep-alive every 15 s

const jobs = new Map();
const removed = new Map(); // by id: what to say of it
let listener = () => {};
let newest, oldest; // the ids at the ends of the unbroken range that has been listed

export const listing = { loaded: false, hasMore: false };

export const onJobsChange = (callback) => listener = callback;
export const jobWithId = (id) => jobs.get(id);
export const whyRemoved = (id) => removed.get(id);
export const allJobs = () => [...jobs.values()].sort((one, other) => one.id < other.id ? 1 : -1); // ids sort by age
export const pathOf = (id) => `v1/videos/${encodeURIComponent(id)}`;

// Answers can overtake each other, so a job that has ended or gone never goes back.
function keep(job) {
  const known = jobs.get(job.id);
  if (!removed.has(job.id) && (!known || unfinished(known))) {
    jobs.set(job.id, { preview: known?.preview, ...job });
  }
}

export function record(job) {
  if (job.status === "deleted") return remove(job.id);
  keep(job);
  listener();
}

export function remove(
  id,
  why = removed.get(id) ?? "There is no such result. It may have been deleted or have expired.",
) {
  jobs.delete(id);
  removed.set(id, why);
  listener();
}

async function list(limit, after) {
  const page = await json(`v1/videos?kind=all&limit=${limit}${after ? `&after=${after}` : ""}`);
  page.data.forEach(keep);
  if (!oldest || !page.has_more || page.last_id <= oldest) {
    [oldest, listing.hasMore] = [page.last_id, page.has_more];
  }
  return page;
}

// Lists the newest jobs, back to the oldest that could have changed.
export async function refreshJobs() {
  const known = [...jobs.keys()], listed = [];
  const [floor] = [newest, ...allJobs().filter(unfinished).map((job) => job.id)].filter(Boolean).sort();
  let page;
  do {
    page = await list(PAGE, page?.last_id);
    listed.push(...page.data.map((job) => job.id));
  } while (page.has_more && page.last_id > floor);
  for (const id of known) if (!listed.includes(id) && (!page.has_more || id > page.last_id)) remove(id);
  [newest] = listed;
  listing.loaded = true;
  listener();
}

export async function loadOlder() {
  await list(OLDER_PAGE, oldest);
  listener();
}

// Fetches a job, and follows each of its steps to the end, through any outage.
export async function follow(id, signal) {
  async function watch() {
    for await (const job of events(`${pathOf(id)}/events`, { signal, silenceS: STREAM_SILENCE_S })) {
      record(job);
      if (document.hidden) return; // a browser allows only six connections for all of its tabs
    }
  }
  try {
    while (!removed.has(id) && (!jobs.has(id) || unfinished(jobs.get(id)))) {
      if (!document.hidden || !jobs.has(id)) await persist(watch, signal);
      await pause();
      signal.throwIfAborted();
    }
  } catch (error) {
    if (error.status === 404) remove(id);
    else if (error.name !== "AbortError") throw error;
  }
}
