"""For work that must outlive the call that began it."""

import contextvars
import uuid

from ray.serve.context import _get_serve_request_context, _set_request_context


def detached(route: str = "", request_id: str = "") -> contextvars.Context:
    """A task's context that logs under the given request, or else the current one.

    When a call is cancelled, Ray and Serve also cancel every call that was made in its context.
    """
    current, context = _get_serve_request_context(), contextvars.Context()
    route, request_id = route or current.route, request_id or current.request_id
    context.run(_set_request_context, route, request_id, _internal_request_id=uuid.uuid4().hex)
    return context
