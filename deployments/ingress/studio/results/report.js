// Shows a finished result's timings and effective settings.

import { $, element, redraw, row } from "../dom.js";
import { asText, duration } from "../words.js";

export function showReport(result) {
  const report = result?.report, key = report?.video_url;
  redraw($("waterfall"), key, () => [report && waterfall(report.stage_ms)]);
  $("settings").hidden = !report;
  $("settings-title").textContent = `Effective settings${result?.lost ? " of the best candidate" : ""}`;
  redraw(
    $("effective"),
    key,
    () =>
      Object.entries({ ...report?.effective, cache: report?.cache }).sort(([a], [b]) => a.localeCompare(b))
        .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, asText(value))]),
  );
}

// The milliseconds of each stage, and their sum.
export function timings({ denoise_steps: _steps, ...stages }) {
  return { stages, total: Object.values(stages).reduce((sum, ms) => sum + ms, 0) };
}

// Stage timings never overlap, so laid end to end they add up to the whole request.
function waterfall(stageMs) {
  const { stages, total } = timings(stageMs), steps = stageMs.denoise_steps;
  let start = 0;
  const rows = Object.entries(stages).map(([name, ms]) => {
    const bar = element("div", { className: "bar" });
    Object.assign(bar.style, { marginLeft: `${99 * start / total}%`, width: `${99 * ms / total}%` });
    for (const share of name === "denoise" && steps.length <= 50 ? steps : [1]) {
      bar.appendChild(element("span", { className: name })).style.flexGrow = share * 1000 + 1;
    }
    start += ms;
    return row(name, bar, duration(ms));
  });
  return element(
    "table",
    { className: "bars" },
    element("caption", {}, `Stage timings: ${duration(total)} in all`),
    ...rows,
  );
}
