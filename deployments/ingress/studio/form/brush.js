// A dialog for painting a mask over a picture, by pointer or keyboard. White is repainted.

import { $ } from "../dom.js";

const MIN_SIDE = 512; // of the canvas, so that strokes on a small picture are smooth
const KEY_STEP = 1 / 40; // of the longer side
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const canvas = $("brush-canvas"), context = canvas.getContext("2d");
let at = [0, 0];

const longerSide = () => Math.max(canvas.width, canvas.height);
const diameter = () => longerSide() * $("brush-size").value / 100;

function moveTo(point, paints) {
  if (paints) {
    Object.assign(context, {
      strokeStyle: $("brush-erase").checked ? "#000" : "#fff",
      lineWidth: diameter(),
      lineCap: "round",
    });
    context.beginPath();
    context.moveTo(...at);
    context.lineTo(point[0] + 0.01, point[1]); // some browsers draw nothing for a line of no length
    context.stroke();
  }
  at = point;
  const percent = (length, whole) => `${100 * length / whole}%`;
  Object.assign($("brush-tip").style, {
    left: percent(at[0], canvas.width),
    top: percent(at[1], canvas.height),
    width: percent(diameter(), canvas.width),
  });
}

function clear() {
  context.fillStyle = "#000";
  context.fillRect(0, 0, canvas.width, canvas.height);
}

const pointOf = (event) =>
  [event.offsetX, event.offsetY].map((offset) => offset * canvas.width / canvas.clientWidth);

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  moveTo(at = pointOf(event), true);
};
canvas.onpointermove = (event) => moveTo(pointOf(event), canvas.hasPointerCapture(event.pointerId));
canvas.onkeydown = (event) => {
  if (!ARROWS[event.key] && event.key !== " ") return;
  event.preventDefault();
  const moved = (ARROWS[event.key] ?? [0, 0]).map((sign, axis) =>
    Math.min(Math.max(at[axis] + sign * KEY_STEP * longerSide(), 0), axis ? canvas.height : canvas.width)
  );
  moveTo(moved, event.shiftKey || event.key === " ");
};
$("brush-size").oninput = () => moveTo(at, false);
$("brush-clear").onclick = clear;
$("brush-cancel").onclick = () => $("brush").close();
$("brush-done").onclick = () => $("brush").close("done");

async function load(image, src) {
  image.src = src;
  await image.decode();
  return image;
}

// `picture` and `mask` are previews. Resolves to a PNG with the picture's proportions, or to null.
export async function paintMask(picture, mask) {
  const { naturalWidth: width, naturalHeight: height } = await load($("brush-picture"), picture.preview);
  const scale = Math.ceil(MIN_SIDE / Math.max(width, height));
  Object.assign(canvas, { width: width * scale, height: height * scale });
  $("brush-frame").style.setProperty("--ratio", width / height);
  clear();
  if (mask) context.drawImage(await load(new Image(), mask.preview), 0, 0, canvas.width, canvas.height);
  moveTo([canvas.width / 2, canvas.height / 2], false);
  $("brush").returnValue = "";
  $("brush").showModal();
  await new Promise((closed) => $("brush").onclose = closed);
  if ($("brush").returnValue !== "done") return null;
  return new File([await new Promise((done) => canvas.toBlob(done))], "painted.png");
}
