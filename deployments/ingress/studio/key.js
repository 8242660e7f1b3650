// The API key, which is kept only for this browser tab, and the form that changes it.

import { $, say } from "./dom.js";

const NAME = "reelserve-key";
const ACCEPTED = "reelserve-key-accepted";
const PLAIN = /^[\x21-\x7e]+$/;

export function apiKey() {
  const key = sessionStorage.getItem(NAME) ?? "";
  return PLAIN.test(key) ? key : null; // any other would make every fetch throw
}

export function askForKey() {
  $("sign-in").hidden = false;
  $("key").focus();
}

// `forget` removes what the page has stored for the old key.
export function startKeyForm(forget) {
  $("change-key").onclick = () => $("sign-in").hidden ? askForKey() : $("sign-in").hidden = !$("work").hidden;
  $("sign-in").onsubmit = async (event) => {
    event.preventDefault();
    const key = $("key").value.trim();
    if (!PLAIN.test(key)) {
      return say("key-error", "A key has no spaces, curly quotes or accents. Paste only the key.");
    }
    if (key === apiKey()) return location.reload();
    // A first key keeps the link that was opened. Loading the page anew leaves nothing of the old key's work.
    if (sessionStorage.getItem(ACCEPTED)) history.replaceState(null, "", location.pathname);
    await forget();
    sessionStorage.clear();
    sessionStorage.setItem(NAME, key);
    location.reload();
  };
}

export const noteKeyAccepted = () => sessionStorage.setItem(ACCEPTED, "yes");
