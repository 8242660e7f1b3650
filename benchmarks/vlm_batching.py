"""Tokens a second of concurrent chats through the service, against plain `generate` one at a time.

python -m benchmarks.vlm_batching
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from deployments.planning.served_vlms import CPU_MODEL
from models.loading.options import cores
from reelserve.launch import Service, serve_config

SUBJECTS = [
    "a cat",
    "the sea at night",
    "an old train",
    "rain",
    "two owls in a barn",
    "bread",
    "a kite",
    "Rome",
]
QUESTIONS = [f"Write a long story about {subject}." for subject in SUBJECTS]


class Plain:
    def __init__(self, source: str, threads: int) -> None:
        torch.set_num_threads(threads)
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
        self._processor = AutoProcessor.from_pretrained(source)
        self._model = AutoModelForImageTextToText.from_pretrained(source, dtype=dtype, device_map=device)

    def answer(self, question: str, tokens: int) -> str:
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": [{"type": "text", "text": question}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device)
        ids = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        answer = ids[0, inputs["input_ids"].shape[1] :]
        assert len(answer) == tokens
        return self._processor.decode(answer, skip_special_tokens=True)


def served(client: httpx.Client, tokens: int) -> list[str]:
    def answer(question: str) -> str:
        settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        request = {"messages": [{"role": "user", "content": question}], **settings}
        reply = client.post("/v1/chat/completions", json=request).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == tokens
        return reply["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(len(QUESTIONS)) as threads:
        return list(threads.map(answer, QUESTIONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=CPU_MODEL)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=max(1, cores() - 1), help="on each side")
    options = parser.parse_args()
    total, ratios = options.tokens * len(QUESTIONS), []
    with tempfile.TemporaryDirectory() as folder:
        vlm = {"source": options.source, "threads": options.threads, "compile": False}
        args = {"models": [{"source": "demo"}], "vlm": vlm, "data_dir": folder}
        with (
            Service(serve_config(args)) as service,
            httpx.Client(base_url=service.url, timeout=None, trust_env=False) as client,
        ):
            plain = Plain(options.source, options.threads)
            plain.answer(QUESTIONS[0], 4)
            served(client, 4)
            for _ in range(options.rounds):
                start = time.perf_counter()
                theirs = [plain.answer(question, options.tokens) for question in QUESTIONS]
                middle = time.perf_counter()
                ours = served(client, options.tokens)
                one, many = total / (middle - start), total / (time.perf_counter() - middle)
                ratios.append(many / one)
                same = sum(a == b for a, b in zip(theirs, ours, strict=True))
                print(f"generate {one:.1f}/s, service {many:.1f}/s: {ratios[-1]:.2f}x; {same} texts equal")
    print(f"median {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
