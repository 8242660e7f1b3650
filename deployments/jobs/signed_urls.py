"""Links to a job's clips that need no API key, and expire."""

import hmac
import secrets
import time
from typing import Any

import sqlalchemy as sa

from deployments.jobs.database import insert_into
from deployments.runtime.errors import ApiError

ROUTE = "/signed/videos/{video_id}/content"
_NAME = "signed_urls"
_secrets = sa.table("reelserve_secrets", sa.column("name"), sa.column("value"))


def signing_secret(engine: sa.Engine) -> bytes:
    """The first replica to start draws it. It is in the database, so that all replicas share it."""
    with engine.begin() as connection:
        row = insert_into(_secrets, connection).values(name=_NAME, value=secrets.token_hex(32))
        connection.execute(row.on_conflict_do_nothing())
        stored = connection.execute(sa.select(_secrets.c.value).where(_secrets.c.name == _NAME))
        return stored.scalar_one().encode()


class SignedUrls:
    def __init__(self, secret: bytes, lifetime_s: int) -> None:
        self._secret, self._lifetime_s = secret, lifetime_s

    def add_to(self, view: dict[str, Any], root: str) -> dict[str, Any]:
        """A job's view, with a link for each clip. `root` is the service's route prefix."""
        # Not inside `clips`, whose entries never change once the job is completed.
        urls = [root + self._url(view, clip["index"]) for clip in view["clips"]]
        return view | {"signed_url": urls[0] if urls else None, "signed_urls": urls}

    def check(self, job_id: str, index: str, expires: str, signature: str) -> int:
        """Takes the link's parts as they were sent, and returns the clip's index. Raises 403."""
        if not hmac.compare_digest(signature.encode(), self._signature(job_id, index, expires).encode()):
            message = "this link is incomplete or has been changed; use the job's signed_url as it is"
            raise ApiError(403, message, code="invalid_signature")
        if int(expires) <= time.time():
            message = "this link has expired; get the job again for a new signed_url"
            raise ApiError(403, message, code="url_expired")
        return int(index)

    def _url(self, view: dict[str, Any], index: int) -> str:
        # The expiry moves in steps, so that polling gives the same link, and a player need not reload.
        step, completed = self._lifetime_s // 2, view["completed_at"]
        age = max(0, int(time.time()) - completed)
        expires = completed + age // step * step + self._lifetime_s
        signature = self._signature(view["id"], str(index), str(expires))
        return f"{ROUTE.format(video_id=view['id'])}?index={index}&expires={expires}&signature={signature}"

    def _signature(self, *parts: str) -> str:
        return hmac.new(self._secret, "\n".join(parts).encode(), "sha256").hexdigest()
