"""A small server of both routes. It is honest until a test gives it a way to cheat."""

import base64
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image
from safetensors.numpy import save


def pixels(work):
    named = repr((work["prompt"], work["seed"], work["steps"])).encode()
    random = np.random.default_rng(list(hashlib.sha256(named).digest()))
    frames = random.integers(20, 200, (work["num_frames"], work["height"], work["width"], 3), np.uint8)
    return frames + np.uint8(work.get("brighter", 0))


def mp4(frames, fps):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=round(fps), options={"preset": "ultrafast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def png(frame, **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", **options)
    return file.getvalue()


class StandIn(ThreadingHTTPServer):
    """`work` changes what is made, `file` its bytes and `answer` what is said. `routes` adds paths."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.keys, self.routes = [], set(), {}
        self.work = self.file = self.answer = lambda value: value

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def generate(self, path, body):
        self.requests.append(body)
        asked = {"num_frames": 1, "fps": 8, "steps": body.get("num_inference_steps")} | body
        if "size" in body:
            asked["width"], asked["height"] = map(int, body["size"].split("x"))
        work, name = self.work(dict(asked)), f"clip_{id(body)}"
        answer = {
            "id": name,
            "effective": asked | {"model": "m", "model_revision": "r1", "dtype": "fp32", "quant": None},
            "cache": [],
            "stage_ms": {"denoise": 0.5, "vae_decode": 0.25, "denoise_steps": [0.25, 0.25]},
        }
        answer["effective"] |= {"steps_run": asked["steps"], "frames": asked["num_frames"]}
        drift = work.get("drift_from", 99)
        dump = {f"step_{k:03d}": np.full(4, 1 + (0.01 if k >= drift else 0), np.float32) for k in range(4)}
        self.routes[f"/v1/clips/{name}/steps"] = lambda: (200, save(dump))
        if path != "/v1/clips":
            data = self.file(png(pixels(work)[0], dpi=(work.get("dpi", 72),) * 2))
            return self.answer(answer | {"data": [{"b64_json": base64.b64encode(data).decode()}]})
        data = self.file(mp4(pixels(work), work["fps"]))
        self.routes[url := f"/v1/clips/{name}/content"] = lambda: (200, data)
        file = {"video_url": url, "video_sha256": hashlib.sha256(data).hexdigest(), "video_bytes": len(data)}
        return self.answer(answer | file)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.keys.add(self.headers.get("Authorization"))
        if route := self.server.routes.get(self.path):
            result = route()
        elif body:
            result = self.server.generate(self.path, json.loads(body))
        else:
            result = 404, b"Not found"
        status, content = result if isinstance(result, tuple) else (200, result)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass
