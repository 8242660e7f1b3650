// Turns proportions and seconds into values on a model's grid.

export const PROPORTIONS = ["16:9", "4:3", "1:1", "3:4", "9:16", "21:9"];
export const AREAS = { smaller: 4 / 9, usual: 1, larger: 9 / 4 }; // as 480p is to 720p, and 1080p to that

// The valid values on either side of `value`.
function around({ first, step, last }, value) {
  const below = first + Math.floor((value - first) / step) * step;
  const top = first + Math.floor((last - first) / step) * step;
  return [below, below + step].map((each) => Math.min(Math.max(each, first), top));
}

export const atMost = (range, value) => around(range, value)[0];
export const onGrid = (range, value) => atMost(range, value) === value;

export function nearest(range, value) {
  const [below, above] = around(range, value);
  return value - below < above - value ? below : above;
}

export const namedSizes = (model) => Object.keys(model.resolutions ?? {});

// The valid size of about `area` pixels whose proportions are nearest to `ratio`.
export function sizeFor(model, ratio, area) {
  const width = Math.sqrt(area * ratio), named = Object.values(model.resolutions ?? {});
  const sizes = named.length
    ? named
    : around(model.grid.width, width).flatMap((w) =>
      around(model.grid.height, width / ratio).map((h) => [w, h])
    );
  // A change of proportions shows more than a change of area.
  const cost = ([w, h]) => 4 * Math.abs(Math.log(w / h / ratio)) + Math.abs(Math.log(w * h / area));
  return sizes.toSorted((one, other) => cost(one) - cost(other))[0];
}

// `source` is the size of the input that the result follows, if there is one.
export function sizeOf(model, { proportions, area = "usual", resolution }, source, redraws) {
  if (model.resolutions?.[resolution]) return model.resolutions[resolution];
  const { width, height } = model.defaults, usual = width * height;
  if (namedSizes(model).length) [proportions, area] = [undefined, "usual"]; // these were for another model
  if (PROPORTIONS.includes(proportions)) {
    const [across, down] = proportions.split(":");
    return sizeFor(model, across / down, usual * AREAS[area]);
  }
  if (!source) {
    return area === "usual" ? [width, height] : sizeFor(model, width / height, usual * AREAS[area]);
  }
  const pixels = source.width * source.height;
  const keepsArea = redraws && area === "usual" && pixels >= usual * AREAS.smaller &&
    pixels <= usual * AREAS.larger;
  return sizeFor(model, source.width / source.height, keepsArea ? pixels : usual * AREAS[area]);
}
