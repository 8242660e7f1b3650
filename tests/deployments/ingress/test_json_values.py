import json
from urllib.parse import unquote_to_bytes

import pytest

from deployments.ingress import json_values
from deployments.ingress.json_values import MAX_VALUES, check_value_count
from deployments.media import inline
from models.errors import Refused


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 7, 1000])
def test_only_what_is_outside_strings_counts_wherever_the_chunks_end(monkeypatch, chunk_bytes):
    monkeypatch.setattr(json_values, "_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(json_values, "MAX_VALUES", 5)
    strings = ['",[{', "\\", '\\",,', "a,\\\\", ",,,,,,"]
    check_value_count(json.dumps(strings).encode())
    with pytest.raises(Refused, match="limit of 5 JSON values"):
        check_value_count(json.dumps([*strings, 0]).encode())


def test_very_long_numbers_count_for_more():
    check_value_count(json.dumps([-1.2345678901234567e-100] * MAX_VALUES, indent=40).encode())
    with pytest.raises(Refused, match="ordinary length"):
        check_value_count(b"[%b]" % b",".join([b"9" * 4000] * 1000))


@pytest.mark.parametrize("chunk_bytes", [3, 4, 5, 6])
def test_percent_escapes_are_decoded_wherever_the_chunks_end(monkeypatch, chunk_bytes):
    monkeypatch.setattr(inline, "_CHUNK_BYTES", chunk_bytes)
    text = b"a%41%%42b%4%43%zz%%%44cd%2541%"
    assert inline.percent_decode(text) == unquote_to_bytes(text)
