"""`Client`: one method for each route of a service."""

import base64
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, Unpack
from urllib.parse import quote, urlencode

from reelserve.client.answers import Job, Output, Report
from reelserve.client.bodies import MAX_BASE64_BYTES, request_body
from reelserve.client.fields import ClipFormat, CommonFields, Fields, ImageFormat, Media, VideoEditFields
from reelserve.client.sniffing import is_video
from reelserve.client.transport import ServiceError, Transport, Unreachable
from reelserve.files import read_bytes
from reelserve.media_fields import makes_clip


class Client:
    """`url` and `api_key` default to REELSERVE_URL and REELSERVE_API_KEY.

    It retries for up to `patience_s` when the queue is full, or when the service restarts during `wait`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout_s: float | None = None,
        patience_s: float = 600,
    ) -> None:
        self.transport = Transport(url, api_key, timeout_s)
        self.patience_s = patience_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.transport.http.close()

    def health(self, model: str | None = None) -> dict[str, Any]:
        """Its `status` is "ok", "loading" or "failed". With `model`, it is that model's alone."""
        path = "/health" if model is None else f"/health?{urlencode({'model': model})}"
        health = self.transport.json("GET", path, checked=False, timeout=10)
        if model is not None and isinstance(health, dict) and list(health) == ["error"]:
            raise ServiceError(str(health["error"]), 404)
        if not isinstance(health, dict) or "stages" not in health:
            raise ServiceError("/health is not that of a reelserve service")
        return health

    def models(self) -> list[dict[str, Any]]:
        """Each with its tasks, grid, defaults and limits. The first is the default."""
        return self.transport.json("GET", "/v1/models")["data"]

    def usage(self) -> list[dict[str, Any]]:
        """This tenant's `requests` and `stage_seconds`, for each `day` and `model`."""
        return self.transport.json("GET", "/v1/usage")["data"]

    def clip(
        self, prompt: str, *, output_format: ClipFormat | None = None, **fields: Unpack[Fields]
    ) -> Output:
        """Waits for one clip. If the connection drops, the work is lost; `submit` survives that."""
        body = self._post("/v1/clips", **_body(prompt, fields, output_format=output_format))
        if "video_b64" in body:
            data = base64.b64decode(body["video_b64"])
        else:
            data = self._get(f"/v1/clips/{quote(body['id'], safe='')}/content")
        return Output(
            _checked(data, body),
            Report.of(body),
            format=body.get("format", "mp4"),
            id=body.get("id"),
            step_dump_route=_step_dump_route(body),
        )

    def images(
        self, prompt: str, n: int = 1, output_format: ImageFormat = "png", **fields: Unpack[Fields]
    ) -> list[Output]:
        return self._images("generations", prompt, n, output_format, fields)

    def edit_image(
        self,
        image: Media,
        prompt: str,
        n: int = 1,
        output_format: ImageFormat = "png",
        **fields: Unpack[CommonFields],
    ) -> list[Output]:
        """Redraws `image`, repaints it under `mask`, or edits it by instruction. It keeps its size."""
        return self._images("edits", prompt, n, output_format, {**fields, "image": image})

    def submit(
        self,
        prompt: str,
        n: int = 1,
        key: str | None = None,
        *,
        output_format: ClipFormat | None = None,
        webhook_url: str | None = None,
        **fields: Unpack[Fields],
    ) -> Job:
        """Stores a job for `n` clips. Submitting the same `key` again returns the same job.

        The service posts a signed event to `webhook_url` when the job completes or fails.
        """
        body = _body(prompt, fields, n=n, output_format=output_format, webhook_url=webhook_url)
        return self._new_job("/v1/videos", body, key)

    def edit_video(
        self,
        video: Media,
        prompt: str,
        n: int = 1,
        key: str | None = None,
        *,
        output_format: ClipFormat | None = None,
        webhook_url: str | None = None,
        **fields: Unpack[VideoEditFields],
    ) -> Job:
        """Like `submit`, for a job that redraws `video`. It keeps its size and frame rate."""
        body = _body(prompt, fields, video=video, n=n, output_format=output_format, webhook_url=webhook_url)
        return self._new_job("/v1/videos/edits", body, key)

    def remix(
        self,
        job: Job | str,
        prompt: str,
        n: int = 1,
        key: str | None = None,
        *,
        output_format: ClipFormat | None = None,
        webhook_url: str | None = None,
        **fields: Unpack[VideoEditFields],
    ) -> Job:
        """`edit_video` of a completed job, or of the job with this id."""
        body = _body(prompt, fields, n=n, output_format=output_format, webhook_url=webhook_url)
        return self._new_job(f"{_video(job if isinstance(job, str) else job.id)}/remix", body, key)

    def extend(
        self,
        video: Media,
        prompt: str,
        seconds: float,
        n: int = 1,
        key: str | None = None,
        *,
        output_format: ClipFormat | None = None,
        webhook_url: str | None = None,
        **fields: Unpack[CommonFields],
    ) -> Job:
        """Like `submit`, for a job whose clip is `video` followed by `seconds` more."""
        sent = {**fields, "video": video, "seconds": seconds}
        body = _body(prompt, sent, n=n, output_format=output_format, webhook_url=webhook_url)
        return self._new_job("/v1/videos/extensions", body, key)

    def validate(
        self, prompt: str, n: int = 1, output_format: str | None = None, **fields: Unpack[Fields]
    ) -> list[str]:
        """Raises what `submit` or `images` would be refused with, or returns the warnings. Nothing runs."""
        kind = "videos" if makes_clip(output_format or "mp4", fields) else "images"
        body = _body(prompt, fields, n=n, output_format=output_format)
        return self._post(f"/v1/{kind}/validate", **body)["warnings"]

    def job(self, job_id: str) -> Job:
        return Job.of(self.transport.json("GET", _video(job_id)))

    def jobs(self, status: str | None = None) -> Iterator[Job]:
        """This tenant's jobs, newest first: all, or those with this status."""
        query: dict[str, Any] = {"limit": 100} | ({} if status is None else {"status": status})
        while True:
            page = self.transport.json("GET", f"/v1/videos?{urlencode(query)}")
            yield from map(Job.of, page["data"])
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def wait(self, job: Job, progress: Callable[[Job], None] = lambda job: None) -> Job:
        """Follows a job to its end, and raises `ServiceError` unless it completed."""
        last_event_at = time.monotonic()
        while not job.finished:
            try:
                for event in self.transport.events("GET", f"{_video(job.id)}/events"):
                    job, last_event_at = Job.of(json.loads(event)), time.monotonic()
                    progress(job)
            except ServiceError as error:
                # Serve's proxy answers a plain 404 until a restarted application has its routes.
                transient = (error.status or 500) >= 500 or str(error).startswith("HTTP 404")
                if not transient or time.monotonic() - last_event_at > self.patience_s:
                    raise
            if not job.finished:
                time.sleep(0.5)
        if job.status != "completed":
            raise ServiceError(job.error or f"the job was {job.status}")
        return job

    def download(self, job: Job) -> list[Output]:
        """The clips of a job that `wait` returned."""
        _require_completed(job)
        paths = [f"{_video(job.id)}/content?index={k}" for k in range(len(job.clips))]
        return [
            Output(
                _checked(self._get(path), clip),
                Report.of(clip),
                format=job.format,
                is_clip=job.kind == "clip",
                id=job.id,
                index=index,
                step_dump_route=f"{path}&variant=steps",
            )
            for index, (path, clip) in enumerate(zip(paths, job.clips, strict=True))
        ]

    def last_frame(self, job: Job, index: int = 0) -> Output:
        """The last frame of a completed job's clip, as a PNG, without downloading the clip."""
        _require_completed(job)
        data = self._get(f"{_video(job.id)}/content?{urlencode({'variant': 'last_frame', 'index': index})}")
        return Output(data, Report.of(job.clips[index]), format="png", is_clip=False)

    def step_dump(self, output: Output) -> bytes:
        """The latents after each step, as safetensors, if the output's request had `step_dump`."""
        if output.step_dump_route is None:
            raise ServiceError("this output has no step dump; ask for one with step_dump", 404)
        return self._get(output.step_dump_route)

    def delete(self, job_id: str) -> None:
        """Cancels the job if it is unfinished."""
        self.transport.json("DELETE", _video(job_id), timeout=10)

    def ask(self, media: bytes | Path, question: str, **settings: Any) -> dict[str, Any]:
        """The whole chat completion about a picture or a video. `settings` are the chat route's fields."""
        return self._post("/v1/chat/completions", _chat(media, question) | settings)

    def ask_stream(self, media: bytes | Path, question: str, **settings: Any) -> Iterator[dict[str, Any]]:
        """The completion's chunks, as they are made."""
        body = _chat(media, question) | settings | {"stream": True}
        for event in self.transport.events("POST", "/v1/chat/completions", body):
            if event == "[DONE]":
                return
            if "error" in (chunk := json.loads(event)):
                raise ServiceError(chunk["error"]["message"])
            yield chunk
        raise Unreachable("the answer broke off")

    def _images(
        self, route: str, prompt: str, n: int, output_format: str, fields: Mapping[str, Any]
    ) -> list[Output]:
        sent = _body(prompt, fields, n=n, output_format=output_format, response_format="b64_json")
        body = self._post(f"/v1/images/{route}", **sent)
        return [_image(body, item, output_format) for item in body["data"]]

    def _new_job(self, path: str, body: Mapping[str, Any], key: str | None) -> Job:
        return Job.of(self._post(path, headers={"Idempotency-Key": key or secrets.token_hex(16)}, **body))

    def _post(self, path: str, body: Any = None, **options: Any) -> Any:
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return self.transport.json("POST", path, body, **options)
            except ServiceError as error:
                if error.status != 429 or time.monotonic() + error.retry_after_s > deadline:
                    raise
                time.sleep(error.retry_after_s)

    def _get(self, path: str) -> bytes:
        with self.transport.stream("GET", path) as answer:
            return answer.read()


def _video(job_id: str) -> str:
    return f"/v1/videos/{quote(job_id, safe='')}"


def _require_completed(job: Job) -> None:
    if job.status != "completed":
        raise ServiceError(f"the job is {job.status}, so it has no clips")


def _body(prompt: str, fields: Mapping[str, Any], **arguments: Any) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if value is not None}
    return request_body({**fields, **given, "prompt": prompt})


def _chat(media: bytes | Path, question: str) -> dict[str, Any]:
    data = media if isinstance(media, bytes) else read_bytes(Path(media), MAX_BASE64_BYTES)
    kind = "video_url" if is_video(data) else "image_url"
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    parts = [{"type": kind, kind: {"url": url}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": parts}]}


def _image(body: dict[str, Any], item: Mapping[str, Any], output_format: str) -> Output:
    """The response's `effective` describes the first image, so give each image its own seeds."""
    own = {name: item[name] for name in ("seed", "noise_seed", "noise_sha256")}
    report = Report.of(body | {"effective": body["effective"] | own})
    data, route = base64.b64decode(item["b64_json"]), _step_dump_route(item)
    return Output(data, report, format=output_format, is_clip=False, id=item.get("id"), step_dump_route=route)


def _step_dump_route(stored: Mapping[str, Any]) -> str | None:
    return f"/v1/clips/{quote(stored['id'], safe='')}/steps" if stored.get("id") else None


def _checked(data: bytes, body: Mapping[str, Any]) -> bytes:
    if hashlib.sha256(data).hexdigest() != body["video_sha256"]:
        raise ServiceError("the clip arrived damaged: its SHA-256 is not the one announced")
    return data
