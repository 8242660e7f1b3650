"""Reads the address of a model, folder or file on the Hugging Face Hub, as copied from a browser."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from huggingface_hub import constants, parse_hf_uri
from huggingface_hub.errors import HfUriError

from models.errors import SetupError

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)


class HubLocation(NamedTuple):
    repo: str
    revision: str | None  # None if the URL names none
    path: str  # of a file or folder in the repository; "" for the whole of it


def parse_hub_url(text: str) -> HubLocation | None:
    """None if `text` is no URL, as with a path or a hub id. A URL that is not of a hub model is refused."""
    url = text.strip()
    if not _URL.match(url):
        return None
    shown = url.partition("?")[0]  # a download link's query may hold a token
    try:
        uri = parse_hf_uri(re.sub(r"^(https?://)?www\.", r"\1", url), constants.ENDPOINT)
    except HfUriError:
        raise SetupError(
            f"{shown} is not the address of a model or file on the Hugging Face Hub; "
            "download the file and give its path"
        ) from None
    if uri.type != "model":
        raise SetupError(f"{shown} is in a {uri.type}, not in a model; download the file and give its path")
    if ".." in PurePosixPath(uri.path_in_repo).parts:
        raise SetupError(f"{shown} has .. in its path; give the address that the hub shows")
    return HubLocation(uri.id, uri.revision, uri.path_in_repo.strip("/"))
