// DOM helpers. All content reaches the page through these, as text and never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function say(id, text) {
  // Screen readers would repeat unchanged text.
  if ($(id).textContent !== (text ?? "")) $(id).textContent = text ?? "";
  $(id).hidden = !text;
}

// Runs `action` and shows its failure, if any, in the element `id`.
export async function reporting(id, action) {
  say(id, "");
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") say(id, error.message);
  }
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("The file cannot be read."));
    reader.readAsDataURL(blob);
  });
}
