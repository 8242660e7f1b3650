// Two results side by side, with their differences in settings and timings.

import { link } from "../address.js";
import { $, element, redraw, reporting, row, say } from "../dom.js";
import { same, toJson } from "../json.js";
import { asText, describe, duration } from "../words.js";
import { follow, jobWithId, whyRemoved } from "./jobs.js";
import { timings } from "./report.js";
import { contentPath, resultOf } from "./result.js";
import { play, shapeScreen } from "./screen.js";

const SIDES = ["left", "right"];
// These follow from the other settings, or are measurements.
const NOT_SETTINGS = ["noise_sha256", "candidates", "peak_memory_mb", "peak_memory_mb_by_stage"];

let shown = { key: null, stop: new AbortController() };

export function showComparison({ job: id, with: other, ...choice }) {
  const ids = [id, other];
  const results = ids.map((each, side) => jobWithId(each) && resultOf(jobWithId(each), side ? {} : choice));
  $("compare-close").href = link({ job: id, ...choice });
  SIDES.forEach((side, index) => {
    const job = results[index]?.job;
    const missing = ids[index]
      ? whyRemoved(ids[index]) ?? "Loading…"
      : "Choose the second result in the history.";
    say(`${side}-title`, job ? job.prompt + (results[index].report ? "" : ` (${describe(job)})`) : missing);
    shapeScreen($(side), job ?? results[0]?.job);
  });
  const key = toJson([ids, results.map((result) => result?.report && contentPath(result))]);
  if (key === shown.key) return;
  shown.stop.abort();
  shown = { key, stop: new AbortController() };
  redraw($("differences"), key, () => results.every((result) => result?.report) ? differences(results) : []);
  reporting("compare-error", () => load(ids, results, shown.stop.signal));
}

async function load(ids, results, signal) {
  for (const side of SIDES) $(side).replaceChildren();
  await Promise.all(
    SIDES.map((side, index) =>
      results[index]?.report
        ? play($(side), results[index], signal)
        : ids[index] && follow(ids[index], signal)
    ),
  );
  for (const video of $("comparison").querySelectorAll("video")) video.currentTime = 0; // so that they play in step
}

function differences(results) {
  const [left, right] = results.map(({ report, seed, lost }) => ({
    ...report.effective,
    seed,
    ...(lost && { noise_seed: undefined }),
  }));
  const names = Object.keys({ ...left, ...right }).sort()
    .filter((name) => !NOT_SETTINGS.includes(name) && !same(left[name], right[name]))
    .filter((name) =>
      name !== "noise_seed" || [left, right].some((each) => (each.noise_seed ?? each.seed) !== each.seed)
    );
  const setting = (name) =>
    row(name, ...[left, right].map((each) => name in each ? asText(each[name]) : "–"));
  const [before, after] = results.map(({ report }) => timings(report.stage_ms)).map(({ stages, total }) => ({
    ...stages,
    total,
  }));
  const timing = (name) => {
    const ratio = before[name] >= 1 && after[name] >= 1
      ? ` (×${(after[name] / before[name]).toFixed(2)})`
      : "";
    return row(
      name,
      name in before ? duration(before[name]) : "–",
      name in after ? duration(after[name]) + ratio : "–",
    );
  };
  const stages = Object.keys({ ...before, ...after }).sort((one, other) =>
    Number(one === "total") - Number(other === "total")
  );
  const table = (caption, rows) => element("table", {}, element("caption", {}, caption), ...rows);
  // A job says which inputs it has, but not what is in them.
  const inputs = results.every(({ job }) => Object.keys(job.inputs).length)
    ? "; inputs are not compared"
    : "";
  return [
    table((names.length ? "Settings that differ" : "The settings are the same") + inputs, names.map(setting)),
    table("Timings", stages.map(timing)),
  ];
}
