// The files that the user has chosen or painted. IndexedDB keeps a copy, so that they survive a reload.

import { randomId } from "../api.js";

const STORE = "files";
const KEEP_MS = 24 * 3600 * 1000; // a closed tab cannot remove its own, so the next visit does

const files = new Map();
const tab = sessionStorage.getItem("reelserve-tab") ?? randomId();
sessionStorage.setItem("reelserve-tab", tab);

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

// Without storage, as in some private windows, a file lasts until the reload, and its slot then says so.
async function inStore(work) {
  try {
    const opening = indexedDB.open("reelserve", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
    const transaction = (await settled(opening)).transaction(STORE, "readwrite");
    await Promise.all([work(transaction.objectStore(STORE)), settled(transaction)]);
  } catch (error) {
    console.warn("Files cannot be kept for a reload", error);
  }
}

// Returns the source of an input.
export async function keepFile(blob) {
  // A chosen File only points to the disk, where it may change.
  const id = randomId(), copy = new Blob([await blob.arrayBuffer()]);
  files.set(id, copy);
  await inStore((store) => store.put({ id, tab, blob: copy, at: Date.now() }));
  return { file: id };
}

export function fileOf(source) {
  if (!files.has(source.file)) throw new Error("The browser no longer has this file. Choose it again.");
  return files.get(source.file);
}

// Loads the files with these ids, and removes the others that are `unwanted`.
const tidy = (ids, unwanted) =>
  inStore(async (store) => {
    for (const record of await settled(store.getAll())) {
      if (ids.includes(record.id)) files.set(record.id, record.blob);
      else if (unwanted(record)) store.delete(record.id);
    }
  });

export const loadFiles = (ids) => tidy(ids, (record) => record.at < Date.now() - KEEP_MS);
export const forgetFiles = () => tidy([], (record) => record.tab === tab);
