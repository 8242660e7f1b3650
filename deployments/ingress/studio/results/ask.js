// The form that asks the VLM a question about the displayed clip or image.

import { events } from "../api.js";
import { $, dataUrl, reporting, say } from "../dom.js";
import { vlm } from "../models.js";

const MAX_TOKENS = 256;
const LOAD_S = 900; // the first question may download the model

export function offerQuestion(file, kind, signal) {
  $("ask").hidden = !(file && vlm());
  say("answer", "");
  say("answer-note", "");
  let asking = false;
  $("ask").onsubmit = async (event) => {
    event.preventDefault();
    if (asking) return;
    asking = true;
    await reporting("result-error", () => ask(file, kind, signal));
    asking = false;
  };
}

async function ask(file, kind, signal) {
  say("answer", "");
  say("answer-note", "Thinking. The first question also loads the model.");
  const type = kind === "image" ? "image_url" : "video_url";
  let text = "", finish = null;
  try {
    const content = [{ type, [type]: { url: await dataUrl(file) } }, {
      type: "text",
      text: $("question").value,
    }];
    const body = {
      model: vlm().id,
      messages: [{ role: "user", content }],
      max_tokens: MAX_TOKENS,
      temperature: 0,
      stream: true,
    };
    for await (const chunk of events("v1/chat/completions", { body, signal, silenceS: LOAD_S })) {
      if (chunk.error) throw new Error(chunk.error.message);
      text += chunk.choices[0]?.delta.content ?? "";
      finish = chunk.choices[0]?.finish_reason ?? finish;
      say("answer", text.trimStart());
      if (text) say("answer-note", "");
    }
  } finally {
    const cut = finish === "length"
      ? "The answer is cut off at its limit of tokens."
      : !finish && text && "The answer broke off.";
    if (!signal.aborted) say("answer-note", cut);
  }
}
