"""Signs an event as the Standard Webhooks specification says."""

import base64
import contextlib
import hmac
import os
import time

from models.errors import SetupError

SECRET_ENV = "REELSERVE_WEBHOOK_SECRET"
MIN_KEY_BYTES = 16


def read_key() -> bytes | None:
    """None if no secret is set."""
    if not (secret := os.environ.get(SECRET_ENV, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        if secret.startswith("whsec_") and len(key) >= MIN_KEY_BYTES:
            return key
    raise SetupError(
        f"{SECRET_ENV} must be whsec_ followed by at least {MIN_KEY_BYTES} random bytes in base64; "
        "make one with: echo whsec_$(openssl rand -base64 32)"
    )


def signed_headers(key: bytes, event_id: str, body: str) -> dict[str, str]:
    """Each attempt is signed anew, because receivers refuse an old timestamp as a replay."""
    timestamp = str(int(time.time()))
    signature = hmac.digest(key, f"{event_id}.{timestamp}.{body}".encode(), "sha256")
    return {
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
