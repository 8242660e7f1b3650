"""Chat speed beside llama.cpp's server, on the same model and cores, by the client's clock.

python -m benchmarks.vlm_llama_cpp -- llama-server -m smol-f16.gguf --mmproj mmproj-f16.gguf

Build the server for this CPU, and convert the model with `size.longest_edge` set to 512 in
preprocessor_config.json, so that both sides make one tile of the picture.
"""

import argparse
import base64
import contextlib
import io
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from PIL import Image

from deployments.planning.served_vlms import CPU_MODEL
from models.loading.options import cores
from reelserve.launch import Service, serve_config
from reelserve.ports import free_port

ROUTE = "/v1/chat/completions"
_numbers = itertools.count()  # no prompt or picture is sent twice, so a first turn is never cached


def tokens_per_second(client: httpx.Client, chats: int, tokens: int) -> float:
    def chat(number: int) -> int:
        messages = [{"role": "user", "content": f"{number}. Write a long story about the sea."}]
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return client.post(ROUTE, json=body).raise_for_status().json()["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(chats) as threads:
        return sum(threads.map(chat, itertools.islice(_numbers, chats))) / (time.perf_counter() - start)


def first_tokens_s(client: httpx.Client) -> list[float]:
    """The wait for the first token about a 512x512 picture, and then for that of the next turn."""
    file = io.BytesIO()
    Image.new("RGB", (512, 512), (next(_numbers) % 256, 90, 200)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    messages: list[dict[str, Any]] = []
    waits = []
    for content in ([picture, {"type": "text", "text": "Describe this picture."}], "Which colour is it?"):
        messages.append({"role": "user", "content": content})
        body = {"messages": messages, "max_tokens": 16, "temperature": 0, "stream": True}
        start, text = time.perf_counter(), ""
        with client.stream("POST", ROUTE, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else []
                piece = "".join(choice["delta"].get("content") or "" for choice in choices)
                if piece and not text:
                    waits.append(time.perf_counter() - start)
                text += piece
        messages.append({"role": "assistant", "content": text.strip()})
    return waits


def measure(client: httpx.Client, tokens: int) -> list[float]:
    return [*(tokens_per_second(client, chats, tokens) for chats in (1, 8)), *first_tokens_s(client)]


@contextlib.contextmanager
def peer(command: list[str], threads: int) -> Iterator[str]:
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --threads {threads} --parallel 8 --ctx-size 8192 --offline"
    with subprocess.Popen([*command, *options.split()], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{command[0]} exited with {process.returncode}; run it alone to see why")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", help="llama-server and its model's options")
    parser.add_argument("--source", default=CPU_MODEL)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=cores(), help="on each side")
    options = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        vlm = {"source": options.source, "dtype": options.dtype, "threads": options.threads, "gpus": 0}
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        args = {"models": [{"source": "demo"}], "vlm": vlm, "data_dir": folder}
        urls = {
            "ours": cleanup.enter_context(Service(serve_config(args))).url,
            "llama.cpp": cleanup.enter_context(peer(options.command, options.threads)),
        }
        fresh = httpx.Limits(max_keepalive_connections=0)  # a server may close one just as it is reused
        clients = {
            name: cleanup.enter_context(
                httpx.Client(base_url=url, timeout=600, limits=fresh, trust_env=False)
            )
            for name, url in urls.items()
        }
        for client in clients.values():
            measure(client, 4)
        ratios = []
        for _ in range(options.rounds):
            ours, theirs = figures = [measure(client, options.tokens) for client in clients.values()]
            for name, (one, eight, first, second) in zip(clients, figures, strict=True):
                print(
                    f"{name}: {one:.0f} and {eight:.0f} tokens/s; first tokens {first:.3f} and {second:.3f} s"
                )
            ratios.append((ours[0] / theirs[0], ours[1] / theirs[1], ours[2] / ours[3]))
    one, eight, turn = map(statistics.median, zip(*ratios, strict=True))
    print(f"medians: one chat {one:.2f}x, eight chats {eight:.2f}x; our second turn {turn:.1f}x our first")


if __name__ == "__main__":
    main()
