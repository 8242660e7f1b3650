// The result panel. It shows one job, from the queue to its file.

import { link } from "../address.js";
import { $, element, redraw, reporting, say } from "../dom.js";
import { toJson } from "../json.js";
import { describe, resumption, unfinished } from "../words.js";
import { showActions } from "./actions.js";
import { offerQuestion } from "./ask.js";
import { follow, jobWithId, whyRemoved } from "./jobs.js";
import { showReport } from "./report.js";
import { contentPath, fileName, resultOf } from "./result.js";
import { play, shapeScreen, showThumbnail } from "./screen.js";

const WAITING = "Your result will show here.";

let following = { id: null, stop: new AbortController() };
let playing = { path: null, stop: new AbortController() };

export function showResult({ job: id, ...choice }) {
  if (following.id !== id) {
    following.stop.abort();
    following = { id, stop: new AbortController() };
    reporting("result-error", () => id && follow(id, following.stop.signal));
  }
  const job = jobWithId(id), result = job && resultOf(job, choice);
  const prompt = result?.report?.effective.prompt ?? job?.revised_prompt ?? job?.prompt;
  say("title", job?.prompt);
  say("rewritten", prompt !== job?.prompt && prompt);
  say("status", job ? describe(job) : whyRemoved(id) ?? (id && "Loading…"));
  say("job-error", job?.error?.message);
  say(
    "preview-note",
    job?.preview && unfinished(job) && "The preview has the right shapes, but not their colours.",
  );
  say("resumed", job && resumption(job));
  $("result").classList.toggle("empty", !job);
  $("status").classList.toggle("live", !!job && unfinished(job));
  Object.assign($("progress"), { value: job?.progress ?? 0, hidden: !job || !unfinished(job) });
  const warnings = result?.report?.warnings ?? job?.warnings ?? [];
  redraw($("warnings"), toJson(warnings), () => warnings.map((text) => element("li", {}, text)));
  showScreen(result);
  showChoices(result);
  showActions(result);
  showReport(result);
}

function showScreen(result) {
  const path = result?.report ? contentPath(result) : null;
  shapeScreen($("screen"), result?.job);
  $("screen").hidden = result?.job.status === "failed";
  if (!path) {
    const preview = result && unfinished(result.job) && result.job.preview;
    const shown = preview
      ? element("img", { src: preview, alt: "A preview in false colours" })
      : element("p", {}, result ? "" : WAITING);
    $("screen").replaceChildren(shown);
  }
  if (path === playing.path) return;
  playing.stop.abort();
  playing = { path, stop: new AbortController() };
  $("download").hidden = true;
  offerQuestion(null);
  if (!path) return;
  const { signal } = playing.stop;
  $("screen").replaceChildren(element("p", {}, "Loading…"));
  reporting("result-error", async () => {
    const { file, src } = await play($("screen"), result, signal);
    Object.assign($("download"), { href: src, download: fileName(result), hidden: false });
    offerQuestion(file, result.job.kind, signal);
  });
}

// The job's other clips, and the candidates of best_of. Until the job ends, only their scores are known.
function showChoices(result) {
  const { job } = result ?? {};
  const caption = (seed, score, best) =>
    element(
      "span",
      {},
      `seed ${seed}`,
      score !== undefined && element("b", {}, `${best ? "★ " : ""}${score.toFixed(3)}`),
    );
  const choices = ({ index, effective }) =>
    (effective.candidates ?? [effective]).map(({ seed, score }) => {
      const thumbnail = showThumbnail(element("div", { className: "thumb" }), { job, index, seed });
      const href = link({ job: job.id, clip: index, seed });
      return element(
        "li",
        {},
        element("a", { href }, thumbnail, caption(seed, score, seed === effective.seed)),
      );
    });
  redraw($("choices"), toJson([job?.id, job?.status, job?.scores]), () => {
    if (!result?.report) {
      return (job?.scores ?? []).map(({ seed, score }) => element("li", {}, caption(seed, score, false)));
    }
    const items = job.clips.flatMap(choices);
    return items.length > 1 ? items : [];
  });
  const current = result && link({ job: job.id, clip: result.index, seed: result.seed });
  for (const choice of $("choices").querySelectorAll("a")) {
    choice.ariaCurrent = String(choice.hash === current);
  }
  say(
    "choices-title",
    $("choices").children.length && (job.scores.length ? "Candidates, with the VLM's scores" : "Results"),
  );
}
