// Shows a finished request's timings, effective settings and warnings.

import { $, element } from "./dom.js";

const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`);

export function showReport({ stage_ms, effective, warnings, cache }) {
  $("warnings").replaceChildren(...(warnings ?? []).map((text) => element("li", {}, text)));
  $("waterfall").replaceChildren(...(stage_ms ? [waterfall(stage_ms)] : []));
  $("settings").hidden = !effective;
  const rows = Object.entries({ ...effective, cache }).sort(([a], [b]) => a.localeCompare(b));
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
  $("effective").replaceChildren(
    ...rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, text(value))]),
  );
}

// Stage timings never overlap, so laid end to end they add up to the whole request.
function waterfall({ denoise_steps: steps, ...stages }) {
  const total = Object.values(stages).reduce((sum, ms) => sum + ms, 0);
  let start = 0;
  const rows = Object.entries(stages).map(([name, ms]) => {
    const bar = element("div", { className: `bar ${name}` });
    Object.assign(bar.style, { marginLeft: `${(99 * start) / total}%`, width: `${(99 * ms) / total}%` });
    for (const share of name === "denoise" && steps?.length <= 50 ? steps : [1]) {
      bar.appendChild(element("span")).style.flexGrow = share * 1000;
    }
    start += ms;
    const cells = [element("td", { className: "track" }, bar), element("td", {}, duration(ms))];
    return element("tr", {}, element("th", { scope: "row" }, name), ...cells);
  });
  return element("table", {}, element("caption", {}, `Stage timings: ${duration(total)} in all`), ...rows);
}
