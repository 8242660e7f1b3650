// The studio's entry point: signs in, then keeps the stages' health and the job list up to date.

import { json, key } from "./api.js";
import { useVlm } from "./ask.js";
import { $, element, say } from "./dom.js";
import { offerModels, startForm } from "./form.js";
import { forgetJobs, refreshJobs, select } from "./history.js";
import { showImage } from "./viewer.js";

const REFRESH_MS = 2000;

let ready = false;

function show(signedIn) {
  ready = signedIn;
  $("sign-in").hidden = signedIn;
  $("request").hidden = $("output").hidden = !signedIn;
}

// Shows each stage's health. Returns the service's error or warning, if it has one.
async function showStages() {
  const health = await fetch("health").then((response) => response.json()).catch(() => ({}));
  const stage = ([name, { status, replicas }]) =>
    element("li", { className: status }, `${name} ${status === "ok" ? `×${replicas}` : status}`);
  $("stages").replaceChildren(...Object.entries(health.stages ?? {}).map(stage));
  Object.assign($("dashboard"), { hidden: !health.dashboard, href: health.dashboard ?? "" });
  return health.error ?? health.warning;
}

async function refresh() {
  const trouble = await showStages();
  try {
    if (!ready) {
      const { data } = await json("v1/models");
      offerModels(data);
      useVlm(data);
      forgetJobs();
      show(true);
    }
    await refreshJobs();
    say("service-error", trouble);
  } catch (error) {
    if (error.status !== 401) return say("service-error", error.message);
    show(false);
    say("service-error", key.get() ? "That API key is not accepted." : "This service needs an API key.");
  }
}

startForm(async (body, still) => (still ? showImage(body) : select(await json("v1/videos", { body }))));

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  refresh();
};

for (;;) {
  if (!document.hidden || !ready) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
