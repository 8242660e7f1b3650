// The request form: model, prompt, input image and settings.

import { asCurl } from "./api.js";
import { changedFields, controlsFor, makesStills } from "./controls.js";
import { $, dataUrl, element, reporting, say } from "./dom.js";

const MAX_PICTURE_MIB = 47; // the request body's limit, less the overhead of base64

let models = [];
let withVlm = false;
let picture = null;

const model = () => models[$("model").selectedIndex];
const takesPicture = () => model()?.tasks.includes("i2v");

export function offerModels(entries) {
  models = entries.filter((entry) => entry.grid);
  withVlm = models.length < entries.length;
  $("model").replaceChildren(...models.map((entry) => new Option(entry.id)));
  showModel();
}

function showModel() {
  const { basic, advanced } = controlsFor(model(), withVlm);
  $("basic").replaceChildren(...basic);
  $("advanced").replaceChildren(...advanced);
  $("prompt").maxLength = model().limits.prompt_characters;
  $("drop").hidden = !takesPicture();
  say("model-note", model().reason);
  const example = (text) => element("button", { type: "button", onclick: () => ($("prompt").value = text) }, text);
  $("examples").replaceChildren(...model().examples.map(example));
}

function body() {
  const image = picture && takesPicture() ? { image: picture } : {};
  return { model: model().id, prompt: $("prompt").value, ...changedFields($("request"), model().defaults), ...image };
}

function usePicture(file) {
  return reporting("request-error", async () => {
    if (!model()) return; // the file was dropped while the page was loading or asking for an API key
    if (file && !takesPicture()) throw new Error(`${model().id} takes no picture.`);
    if (file?.size > MAX_PICTURE_MIB * 2 ** 20) throw new Error(`A picture can have at most ${MAX_PICTURE_MIB} MiB.`);
    picture = file ? await dataUrl(file) : null;
    $("picture-name").textContent = file?.name ?? "Drop or choose a first frame";
    $("picture-preview").hidden = $("picture-remove").hidden = !file;
    if (file) $("picture-preview").src = picture;
    $("picture").value = "";
  });
}

async function copyCurl() {
  const command = asCurl(makesStills(model()) ? "v1/images/generations" : "v1/clips", body());
  $("curl-text").textContent = command;
  $("curl-box").hidden = false;
  // Browsers give the clipboard only to localhost and https pages.
  const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
  say("curl-note", copied ? "Copied." : "Select the command to copy it.");
}

// `generate(body, still)` resolves once the request has been accepted.
export function startForm(generate) {
  $("model").onchange = showModel;
  $("curl").onclick = copyCurl;
  $("picture").onchange = () => usePicture($("picture").files[0]);
  $("picture-remove").onclick = () => usePicture(null);
  // The service accepts formats that browsers cannot show.
  $("picture-preview").onerror = () => ($("picture-preview").hidden = true);
  document.ondragover = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    usePicture(event.dataTransfer.files[0]);
  };
  $("request").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
  });
  $("request").addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  $("request").onsubmit = (event) => {
    event.preventDefault();
    reporting("request-error", () => generate(body(), makesStills(model())));
  };
}
