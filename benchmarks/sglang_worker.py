"""Runs in SGLang's environment. It answers each line of JSON, a request, with a line of timings."""

import importlib
import json
import os
import sys
import time

STAGES = {"TextEncodingStage": "text_encode", "DenoisingStage": "denoise", "DecodingStage": "vae_decode"}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SGLang's processes log to standard output
    generator = importlib.import_module("sglang.multimodal_gen").DiffGenerator.from_pretrained(
        model_path=sys.argv[1],
        model_id="Wan2.1-T2V-1.3B-Diffusers",
        backend="sglang",
        num_gpus=1,
        host="127.0.0.1",
        warmup_mode="off",
        dit_precision="bf16",
        vae_decode_precision="bf16",
        text_encoder_precisions=["bf16"],
    )
    try:
        for line in sys.stdin:
            request = json.loads(line)
            request["num_inference_steps"] = request.pop("steps")
            start = time.perf_counter()
            result = generator.generate(sampling_params_kwargs=request | {"save_output": True})
            seconds = {"total": time.perf_counter() - start}
            seconds |= {ours: result.metrics["stages"][theirs] / 1000 for theirs, ours in STAGES.items()}
            print(json.dumps(seconds), file=answers, flush=True)
    finally:
        generator.shutdown()


if __name__ == "__main__":
    main()
