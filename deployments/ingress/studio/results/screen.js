// Puts a result's file, or its thumbnail, on the page.

import { blob, persist } from "../api.js";
import { element } from "../dom.js";
import { contentPath } from "./result.js";

const DOWNLOAD_SILENCE_S = 60; // a large file may wait for the service's budget of downloads

// Resolves to the file and its URL, which lasts until `signal` aborts.
export async function play(screen, result, signal) {
  const file = await persist(
    () => blob(contentPath(result), { signal, silenceS: DOWNLOAD_SILENCE_S }),
    signal,
  );
  signal.throwIfAborted();
  const src = URL.createObjectURL(file);
  signal.addEventListener("abort", () => URL.revokeObjectURL(src));
  const autoplay = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  const media = file.type.startsWith("image/")
    ? element("img", { src, alt: `The ${result.job.kind}` })
    : element("video", { src, controls: true, loop: true, autoplay, muted: true, playsInline: true });
  media.onerror = () =>
    signal.aborted ||
    screen.replaceChildren(element("p", {}, "This browser cannot play it. Download it instead."));
  screen.replaceChildren(media);
  return { file, src };
}

export function shapeScreen(screen, job) {
  const [width, height] = job?.size.split("x") ?? [16, 9];
  screen.style.setProperty("--ratio", width / height);
}

const waiting = new WeakMap();
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    load(target, waiting.get(target));
  }
}, { rootMargin: "400px" });

// Fills `box` once it comes into view, since the service decodes the clip for each thumbnail.
export function showThumbnail(box, result) {
  waiting.set(box, contentPath(result, "thumbnail"));
  observer.observe(box);
  return box;
}

async function load(box, path) {
  const file = await persist(() => blob(path, { silenceS: DOWNLOAD_SILENCE_S })).catch(() => null);
  if (!file) return box.replaceChildren("No file");
  const src = URL.createObjectURL(file);
  box.replaceChildren(element("img", { src, alt: "", onload: () => URL.revokeObjectURL(src) }));
}
