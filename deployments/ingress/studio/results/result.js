// One file of a job: one of its `n` clips or images, or a best_of candidate that lost.

import { asSeed } from "../json.js";
import { modelNamed } from "../models.js";
import { pathOf } from "./jobs.js";

// `clip` and `seed` come from the page's address, so they may be anything.
export function resultOf(job, { clip = "0", seed = undefined } = {}) {
  const report = job.clips.find((each) => String(each.index) === clip) ?? job.clips[0];
  const best = report?.effective.seed ?? job.seed;
  const candidate = report?.effective.candidates?.find((each) => String(each.seed) === seed);
  const chosen = candidate?.seed ?? best;
  return { job, report, index: report?.index ?? 0, seed: chosen, lost: chosen !== best };
}

export const contentPath = ({ job, index, seed }, variant = "video") =>
  `${pathOf(job.id)}/content?variant=${variant}&index=${index}&seed=${seed}`;

export function fileName({ job, seed }) {
  const words = job.prompt.toLowerCase().match(/[a-z0-9]+/g) ?? [job.kind];
  return `${words.join("-").slice(0, 40)}-${seed}.${job.format}`;
}

// The settings that give this very file, with no rewrite or choice to come out otherwise.
export function exactSettings({ job, report, seed }) {
  if (!report) return job.settings;
  const settings = { ...job.settings, prompt: report.effective.prompt, seed };
  if ("noise_seed" in settings) {
    settings.noise_seed = asSeed(BigInt(settings.noise_seed) + BigInt(seed) - BigInt(job.seed));
  }
  for (const name of ["n", "best_of", "enhance_prompt"]) delete settings[name];
  const defaults = modelNamed(job.model)?.defaults ?? {};
  if (defaults.best_of) settings.best_of = 1;
  if (defaults.enhance_prompt) settings.enhance_prompt = false;
  return settings;
}
