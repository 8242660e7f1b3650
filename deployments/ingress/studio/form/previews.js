// Each input as the service decodes it. The browser's own picture could differ, and it cannot show HEIC or TIFF.

import { json, persist } from "../api.js";
import { dataUrl } from "../dom.js";
import { toJson } from "../json.js";
import { fileOf } from "./files.js";

const DECODE_S = 60;
const MAX_KEPT = 128;

const previews = new Map();
let listener = () => {};

export const onPreview = (callback) => listener = callback;

export const isVideoRole = (role) => role === "video" || role === "control_video";

// An input's source as a request sends it.
export const mediaOf = (source) => source.file ? dataUrl(fileOf(source)) : source;

// Starts to fetch the preview, if that is new. It gets `value` or `error`, and then `done` resolves.
export function previewOf({ role, source }, frame = "first") {
  const body = { role: isVideoRole(role) ? "video" : role === "mask" ? "mask" : "image", frame };
  const key = toJson([body, source]);
  if (!previews.has(key)) {
    const fetchIt = async () =>
      json("v1/inputs/preview", { body: { ...body, file: await mediaOf(source) }, silenceS: DECODE_S });
    const preview = { key, value: null, error: null, done: null };
    preview.done = persist(fetchIt).then((value) => preview.value = value, (error) => preview.error = error)
      .then(() => listener());
    previews.set(key, preview);
    if (previews.size > MAX_KEPT) previews.delete(previews.keys().next().value);
  }
  return previews.get(key);
}
