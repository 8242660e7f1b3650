// The form that asks the VLM a question about the displayed clip or image.

import { events } from "./api.js";
import { $, dataUrl, reporting, say } from "./dom.js";

const MAX_TOKENS = 256;

let vlm = null;

export function useVlm(entries) {
  vlm = entries.find((entry) => entry.tasks.includes("chat"))?.id;
}

export function offerQuestion(file, signal) {
  $("ask").hidden = !(file && vlm);
  say("answer", "");
  $("ask").onsubmit = async (event) => {
    event.preventDefault();
    const button = $("ask").querySelector("button");
    button.disabled = true;
    say("answer", "Thinking. The first question also loads the model.");
    let text = "";
    await reporting("result-error", async () => {
      const type = file.type.startsWith("image/") ? "image_url" : "video_url";
      const content = [{ type, [type]: { url: await dataUrl(file) } }, { type: "text", text: $("question").value }];
      const body = { model: vlm, messages: [{ role: "user", content }], max_tokens: MAX_TOKENS, temperature: 0, stream: true };
      for await (const chunk of events("v1/chat/completions", { body, signal })) {
        if (chunk.error) throw new Error(chunk.error.message);
        text += chunk.choices[0]?.delta.content ?? "";
        if (text) say("answer", text.trimStart());
      }
    });
    if (!text) say("answer", "");
    button.disabled = false;
  };
}
