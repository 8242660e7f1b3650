"""The same work by transformers alone."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from models.vlm.chat import ImagePart, VideoPart


class Reference:
    def __init__(self, source):
        self.processor = AutoProcessor.from_pretrained(source)
        self.model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        self.tokenizer = self.processor.tokenizer

    def inputs(self, messages, options=None, **switch):
        def block(part):
            if isinstance(part, ImagePart):
                return {"type": "image", "image": part.image}
            if isinstance(part, VideoPart):
                return {"type": "video", "video": part.frames}
            return {"type": "text", "text": part}

        return self.processor.apply_chat_template(
            [{"role": m.role, "content": [block(part) for part in m.parts]} for m in messages],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(options or {}),
            **switch,
        )

    def generate(self, inputs, count, **options):
        """The text, and the log-probability of each token but a closing one."""
        output = self.model.generate(
            **inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **options
        )
        ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        logprobs = [float(row[0].log_softmax(-1)[i]) for row, i in zip(output.logits, ids, strict=True)]
        if ids[-1] == self.model.generation_config.eos_token_id:
            logprobs.pop()
        return self.tokenizer.decode(ids, skip_special_tokens=True), logprobs

    @torch.inference_mode()
    def score(self, inputs, target):
        """In one pass over the prompt and the target, with no cache."""
        ids = self.tokenizer(target, add_special_tokens=False, return_tensors="pt")["input_ids"]
        ids = ids.to(self.model.device)
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": ids * 0}
        inputs = {k: torch.cat([v, more[k]], 1) if k in more else v for k, v in inputs.items()}
        logits = self.model(**inputs).logits[0, -ids.shape[1] - 1 : -1]
        return logits.float().log_softmax(-1).gather(1, ids.T)[:, 0].tolist()
