"""Checks a VLM: compares a short greedy completion from our engine with transformers' `generate`."""

import asyncio
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from models.check.cases import VlmCase
from models.check.measuring import gradient_image, release_memory, synchronized_time
from models.check.report import ModelResult, OutputError, StageResult
from models.loading.options import cores
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, ImagePart, SamplingParams
from models.vlm.engine import VlmEngine
from models.vlm.input_processor import InputProcessor
from models.vlm.loading import load
from models.vlm.vocabulary import Vocabulary

TOKENS = 16
MESSAGES = [
    ChatMessage("user", [ImagePart(gradient_image(224, 224)), "Which colours does this picture have?"])
]
# Near a logit of 20, bf16 values are 0.125 apart, so a few roundings can add up to the second limit.
FLOAT32_LIMIT, HALF_PRECISION_LIMIT = 1e-3, 0.3

Tokens = list[tuple[bytes, float]]  # each token's bytes and log-probability


def check_vlm(case: VlmCase, result: ModelResult) -> None:
    device = "cuda" if case.on_gpu else "cpu"
    before = release_memory(device)
    reply, seconds, dtype = _run_ours(case)
    peak = torch.cuda.max_memory_allocated() - before if case.on_gpu else None
    result.settings |= {"device": device, "dtype": str(dtype).removeprefix("torch.")}
    result.stages = [StageResult("vlm", seconds, None, peak)]
    result.notes.append(f"it answered {reply.content!r}")
    release_memory(device)
    theirs, stock_seconds = _run_stock(case, device, dtype)
    result.stages = [StageResult("vlm", seconds, stock_seconds, peak)]

    ours = [(token.data, token.logprob) for token in reply.tokens]
    worst = 0.0
    for index, ((our_token, our_logprob), (token, logprob)) in enumerate(zip(ours, theirs, strict=False)):
        worst = max(worst, abs(our_logprob - logprob))
        if our_token != token:  # after this the two continue different texts, so stop comparing
            lines = result.failures if dtype == torch.float32 else result.notes
            lines.append(f"the answer differs from that of `generate` from token {index + 1} on")
            break
    if not ours:
        result.warnings.append("not compared with `generate`: the answer is empty")
        return
    limit = FLOAT32_LIMIT if dtype == torch.float32 else HALF_PRECISION_LIMIT
    result.errors = [OutputError("log-probabilities", "generate", worst, limit=limit)]


def _run_ours(case: VlmCase) -> tuple[ChatOutput, float, torch.dtype]:
    model, processor = load(case.source, case.revision, case.dtype, case.trust_remote_code, case.on_gpu)
    engine = VlmEngine(model, processor, threads=cores(), compiled=None)
    greedy = SamplingParams(temperature=0, repetition_penalty=1)
    chat = ChatRequest(MESSAGES, greedy, TOKENS, top_logprobs=0, thinking=False)
    try:
        for _ in range(2):  # the first warms up
            if case.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            start = synchronized_time()
            reply = asyncio.run(engine.complete(chat))
        return reply, synchronized_time() - start, model.dtype
    finally:
        engine.close()


def _run_stock(case: VlmCase, device: str, dtype: torch.dtype) -> tuple[Tokens, float]:
    options: dict[str, Any] = {"revision": case.revision, "trust_remote_code": case.trust_remote_code}
    processor = AutoProcessor.from_pretrained(case.source, **options)
    model = AutoModelForImageTextToText.from_pretrained(
        case.source, dtype=dtype, device_map=device, use_kernels=False, **options
    )
    vocabulary = Vocabulary(processor)
    input_processor = InputProcessor(model, processor, vocabulary)  # so both sides see the same image tiles
    for _ in range(2):
        start = synchronized_time()
        prompt = input_processor.build(MESSAGES, False)
        inputs = {name: _to(value, device, dtype) for name, value in prompt.inputs.items()}
        output = model.generate(
            **inputs,
            max_new_tokens=TOKENS,
            do_sample=False,
            repetition_penalty=1.0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    seconds, ids = synchronized_time() - start, output.sequences[0, len(prompt.ids) :].tolist()
    steps = zip(ids, output.logits, strict=True)
    return [(vocabulary.bytes_of(i), float(row[0].float().log_softmax(-1)[i])) for i, row in steps], seconds


def _to(value: Any, device: str, dtype: torch.dtype) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, dtype if value.is_floating_point() else value.dtype)
