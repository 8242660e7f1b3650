// The operator's view: each stage's load, and the way of the caller's recent requests through the stages.

import { link } from "./address.js";
import { json } from "./api.js";
import { $, element, redraw, row, say } from "./dom.js";
import { toJson } from "./json.js";
import { jobWithId } from "./results/jobs.js";
import { duration, memory, PHASES } from "./words.js";

const MAX_REQUESTS = 16;

export async function refreshOperator() {
  const { stages, requests, now } = await json("v1/activity");
  redraw($("loads"), toJson(stages), () => stages.map(load));
  const backlog = (stage) => stage.waiting / Math.max(1, stage.replicas);
  const [busiest] = stages.toSorted((one, other) => backlog(other) - backlog(one));
  say(
    "advice",
    busiest.waiting
      ? `${busiest.deployment} has the longest backlog. More replicas of it would help most.`
      : "No stage has a backlog.",
  );
  showTimeline(requests.slice(-MAX_REQUESTS), now);
}

function load(
  { deployment, status, replicas, running, waiting, device, peak_memory_mb: peak, budget_mb: budget },
) {
  const used = [peak && memory(peak), budget && `${peak ? "of" : "up to"} ${memory(budget)}`].filter(Boolean)
    .join(" ");
  const where = device === "cuda" ? "GPU" : "CPU";
  const cells = [status === "ok" ? replicas : status, running, waiting, used ? `${used}, ${where}` : where];
  return Object.assign(row(deployment, ...cells), { className: waiting ? "backlog" : "" });
}

function showTimeline(requests, now) {
  const runs = requests.flatMap((request) => {
    const spans = request.spans.map((span) => ({ ...span, end: span.end ?? now }));
    return [...Map.groupBy(spans, (span) => span.seed).values()].map((spans) => ({ ...request, spans }));
  });
  const spans = runs.flatMap((run) => run.spans);
  const busy = busyTime(spans), total = busy(now) || 1;
  const labels = runs.map((run) => jobWithId(run.job)?.prompt ?? `${run.model} ${run.kind}`);
  const bar = ({ phase, start, end }) => {
    const node = element("span", {
      className: phase,
      title: `${PHASES[phase]}: ${duration(1000 * (end - start))}`,
    });
    Object.assign(node.style, {
      left: `${100 * busy(start) / total}%`,
      width: `${100 * (end - start) / total}%`,
    });
    return node;
  };
  redraw($("timeline"), toJson([runs, labels]), () =>
    runs.map(({ job, spans }, index) => {
      const track = element("div", { className: "lane", role: "img" }, ...spans.map(bar));
      track.ariaLabel = [...track.children].map((node) => node.title).join(", ");
      const label = job ? element("a", { href: link({ job }) }, labels[index]) : labels[index];
      return row(label, track, duration(1000 * (spans.at(-1).end - spans[0].start)));
    }));
  const phases = Object.keys(PHASES).filter((phase) => spans.some((span) => span.phase === phase));
  redraw(
    $("legend"),
    phases.join(),
    () => phases.map((phase) => element("li", {}, element("span", { className: phase }), PHASES[phase])),
  );
  say(
    "timeline-note",
    runs.length ? `${duration(1000 * total)} across, without idle time` : "None since the service started",
  );
}

// Maps a moment to the busy time before it, or an idle night would squeeze every bar to nothing.
function busyTime(spans) {
  const periods = [];
  for (const { start, end } of spans.toSorted((one, other) => one.start - other.start)) {
    if (start <= periods.at(-1)?.end) periods.at(-1).end = Math.max(end, periods.at(-1).end);
    else periods.push({ start, end });
  }
  return (moment) =>
    periods.reduce((sum, { start, end }) => sum + Math.max(0, Math.min(moment, end) - start), 0);
}
