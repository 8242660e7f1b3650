// What a draft comes to on its model: the mode, the inputs that are used, the task, and the size and length.

import { modelNamed, models, modesOf, taskFor } from "../models.js";
import { previewOf } from "./previews.js";
import { atMost, namedSizes, nearest, sizeOf } from "./size.js";

// The result follows the first of these that it has, as in the service.
export const ROLES = [
  "video",
  "control_video",
  "image",
  "keyframes",
  "last_image",
  "mask",
  "reference_images",
];

export const FITS = ["crop", "pad", "stretch"];

export function planOf(draft) {
  const model = modelNamed(draft.model) ?? models()[0], modes = modesOf(model);
  const mode = modes.find((each) => each.name === draft.mode) ?? modes[0];
  const inputs = ROLES.filter((role) => mode.roles.includes(role))
    .flatMap((role) => draft.inputs.filter((input) => input.role === role));
  const task = draft.extra.task ?? taskFor(model, mode, inputs.map((input) => input.role));
  const extending = mode.name === "extend", { fields } = draft;
  const previews = inputs.map((input) => previewOf(input, extending ? "last" : "first"));
  const source = previews[0]?.value;
  const defaults = { ...model.defaults, ...model.inputs[task]?.defaults };

  const redraws = mode.name === "redraw" || task === "i2i" || task === "inpaint";
  const given = draft.kept ?? (extending && source);
  const automatic = given ? [given.width, given.height] : sizeOf(model, fields, source, redraws);
  const freeSize = !draft.kept && !namedSizes(model).length;
  const size = [fields.width, fields.height].map((side, axis) => freeSize && Number(side) || automatic[axis]);

  const usualFps = (extending || redraws) && source?.fps
    ? Math.min(Math.max(source.fps, 0.1), 240)
    : defaults.fps;
  const fps = Number(fields.fps) || usualFps, lengths = model.grid.num_frames;
  let frames = defaults.num_frames;
  if (fields.seconds && !extending) frames = nearest(lengths, fields.seconds * fps);
  else if (source?.fps && !extending) {
    frames = atMost(lengths, Math.min(frames, source.frames * fps / source.fps));
  }
  const freeLength = mode.name !== "image" && lengths.first < lengths.last;
  frames = freeLength && Number(fields.num_frames) || frames;

  const fitted = !extending && inputs.some((input) => input.role !== "reference_images");
  return {
    model,
    modes,
    mode,
    inputs,
    previews,
    task,
    defaults,
    size,
    automatic,
    freeSize,
    freeLength,
    fps,
    usualFps,
    frames,
    fitted,
    usualFit: FITS.includes(defaults.fit) ? defaults.fit : "crop",
  };
}
