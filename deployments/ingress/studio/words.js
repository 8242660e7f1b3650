// Times, sizes and a job's state in words.

import { toJson } from "./json.js";

export const PHASES = {
  queue: "Queued",
  enhance_prompt: "Rewriting the prompt",
  text_encode: "Encoding the prompt",
  denoise: "Denoising",
  paused: "Paused for another request",
  recovering: "Interrupted by a fault or a restart",
  decode_queue: "Waiting for the decoder",
  vae_decode: "Decoding",
  mux: "Writing the file",
  best_of: "Judging the candidates",
};

export const unfinished = (job) => job.status === "queued" || job.status === "in_progress";

export function duration(ms) {
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`;
  const seconds = Math.round(ms / 1000);
  return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

function roughly(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const memory = (mb) => mb < 1024 ? `${Math.round(mb)} MiB` : `${(mb / 1024).toFixed(1)} GiB`;

export const asText = (value) => typeof value === "string" ? value : toJson(value ?? null);

export function describe(job) {
  if (!unfinished(job)) return job.status === "completed" ? "Done" : "Failed";
  if (job.waiting_for) return `Waiting: ${job.waiting_for}`;
  if (job.phase === "recovering") return `${PHASES.recovering}; it will go on`;
  const step = `${job.step} of ${job.steps}`;
  const doing = { denoise: `Step ${step}`, paused: `${PHASES.paused} at step ${step}` }[job.phase] ??
    PHASES[job.phase];
  const place = ["queue", "paused"].includes(job.phase) && job.queue_position &&
    `place ${job.queue_position}`;
  // The estimate leaves out the VLM's time, so it would be wrong while the VLM works.
  const timed = job.eta_s !== null && !["enhance_prompt", "best_of", "mux"].includes(job.phase);
  return [doing, place, timed && `about ${roughly(job.eta_s)} left`].filter(Boolean).join(" · ");
}

export const resumption = ({ resumed_from_step: step }) =>
  step !== null && `Resumed from step ${step} after an interruption.`;
