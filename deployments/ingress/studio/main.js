// The studio's entry point: starts each part, then keeps the service's state up to date.

import { address } from "./address.js";
import { json, pause } from "./api.js";
import { $, clearTransientErrors, element, redraw, say } from "./dom.js";
import { forgetDraft, loadDraft } from "./form/draft.js";
import { showForm, startForm } from "./form/form.js";
import { apiKey, askForKey, noteKeyAccepted, startKeyForm } from "./key.js";
import { toJson } from "./json.js";
import { refreshModels } from "./models.js";
import { refreshOperator } from "./operator.js";
import { showComparison } from "./results/compare.js";
import { showHistory, startHistory } from "./results/history.js";
import { allJobs, onJobsChange, refreshJobs } from "./results/jobs.js";
import { showResult } from "./results/viewer.js";
import { unfinished } from "./words.js";

const REFRESH_MS = 2000;
const LISTED_STAGES = 4; // those of one model and a VLM; the header has no room for more

let outage = false;

function show() {
  if ($("work").hidden) return;
  const { view, job, with: other } = address();
  const panel = view === "stages" ? "operator" : job && other !== undefined ? "comparison" : "result";
  for (const id of ["operator", "comparison", "result"]) $(id).hidden = id !== panel;
  showResult(panel === "result" ? address() : {});
  showComparison(panel === "comparison" ? address() : {});
  showHistory();
  return panel;
}

function showHealth(health) {
  const stage = ([name, { status, replicas }]) =>
    element("li", { className: status }, `${name} ${status === "ok" ? `×${replicas}` : status}`);
  const all = Object.entries(health.stages ?? {}), others = all.filter(([, { status }]) => status !== "ok");
  const ready = element(
    "li",
    { className: "ok" },
    `${all.length - others.length} of ${all.length} stages ready`,
  );
  redraw(
    $("stages"),
    toJson(all),
    () => all.length <= LISTED_STAGES ? all.map(stage) : [ready, ...others.map(stage)],
  );
  Object.assign($("dashboard"), { hidden: !health.dashboard, href: health.dashboard ?? "" });
  if (health.stages) $("change-key").hidden = !health.api_keys;
}

async function refresh() {
  const health = json("health", { anyStatus: true }).catch(() => ({}));
  health.then(showHealth);
  try {
    if (await refreshModels()) showForm();
    noteKeyAccepted();
    const opening = $("work").hidden;
    if (opening) $("sign-in").hidden = true;
    $("work").hidden = false;
    const panel = show();
    await refreshJobs();
    if (panel === "operator") await refreshOperator();
    if (opening && location.hash) $(panel).scrollIntoView({ block: "start" }); // on a phone it is below the form
    const { error, warning } = await health;
    say("service-error", error ?? warning);
    if (outage) clearTransientErrors();
    outage = false;
  } catch (error) {
    outage = error.status !== 401;
    if (outage) say("service-error", `${error.message.replace(/[^.?]$/, "$&.")} The page keeps trying.`);
    else signOut();
  }
  document.body.classList.toggle("outage", outage);
}

function signOut() {
  $("work").hidden = true;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if ($("sign-in").hidden) askForKey();
  say("service-error", apiKey() ? "That API key is not accepted." : "This service needs an API key.");
}

startKeyForm(forgetDraft);
await loadDraft();
startForm();
startHistory();
onJobsChange(show);
addEventListener("hashchange", () => {
  const panel = show();
  if (panel === "operator") refreshOperator().catch(() => {}); // the next refresh reports a failure
  if (panel) $(panel).scrollIntoView({ block: "start" });
});

for (;; await pause(REFRESH_MS)) {
  if (!document.hidden || $("work").hidden || allJobs().some(unfinished)) await refresh();
}
