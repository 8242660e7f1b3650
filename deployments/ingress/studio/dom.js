// DOM helpers. All content reaches the page through these, as text and never as HTML.

/** @returns {any} */
export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function row(heading, ...cells) {
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, heading),
    ...cells.map((cell) => element("td", {}, cell)),
  );
}

export function say(id, text) {
  // Screen readers would repeat unchanged text.
  if ($(id).textContent !== (text || "")) $(id).textContent = text || "";
  $(id).hidden = !text;
}

// Like replaceChildren, but a node that stays keeps the focus.
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) =>
    parent.children[index] === node || parent.insertBefore(node, parent.children[index])
  );
}

const drawn = new WeakMap();

// Fills `parent` from `draw` only if `key` has changed, so that polling disturbs no focus or selection.
export function redraw(parent, key, draw) {
  if (drawn.get(parent) === key) return;
  drawn.set(parent, key);
  const controls = () => [...parent.querySelectorAll("a, button, input")];
  const focused = controls().indexOf(document.activeElement);
  parent.replaceChildren(...draw().filter(Boolean));
  if (focused >= 0) (controls()[focused] ?? controls().at(-1))?.focus({ preventScroll: true });
}

// Runs `action` and shows its failure, if any, in the element `id`.
export async function reporting(id, action) {
  say(id, "");
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    say(id, error.message);
    $(id).classList.toggle("transient", !!error.transient);
    $(id).scrollIntoView({ block: "nearest" });
  }
}

export function clearTransientErrors() {
  for (const node of document.querySelectorAll(".transient")) say(node.id, "");
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("The file cannot be read. Choose it again."));
    reader.readAsDataURL(blob);
  });
}
