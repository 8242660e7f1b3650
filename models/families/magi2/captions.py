"""Formats a prompt for MAGI-2's text encoder.

The model was trained on structured JSON captions, rendered as lines of text. A prompt in that JSON format is
rendered the same way, and any other prompt is left unchanged.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

FIGURE = "<Figure 1>"
_REFERENCE = f"The first frame refers to {FIGURE}"
_LOOKS = ("gender", "age_group", "ethnicity", "clothing", "appearance_details")
MAX_DEPTH = 100  # JSON nested deeper than this is treated as plain text

Object = dict[str, Any]


def with_image_reference(prompt: str) -> str:
    """Extends the prompt with a reference to the input image."""
    caption = _parse(prompt)
    if caption is None:
        return f"{prompt}reference_layer:{_REFERENCE}"
    return _valid_unicode(json.dumps(caption | {"reference_layer": [_REFERENCE]}, ensure_ascii=False))


def render_caption(prompt: str) -> str:
    caption = _prune(_parse(prompt) or {})
    if "global_layer" not in caption:
        return prompt
    references = caption.get("reference_layer")
    lines = [
        *_scene(_object(caption, "global_layer")),
        *_timeline(_object(caption, "dynamic_layer")),
        *(map(str, references) if isinstance(references, list) else ()),
    ]
    return _valid_unicode("\n".join(line for line in lines if line.strip()))


def _parse(prompt: str) -> Object | None:
    try:
        parsed = json.loads(prompt)
    except (ValueError, RecursionError):
        return None
    level = [parsed]
    for _ in range(MAX_DEPTH):
        containers = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [child for children in containers for child in children]
    return parsed if isinstance(parsed, dict) and not level else None


def _valid_unicode(text: str) -> str:
    """A JSON escape can spell half a surrogate pair, which tokenizers reject."""
    return text.encode(errors="replace").decode()


def _prune(value: Any) -> Any:
    if isinstance(value, list):
        return [_prune(entry) for entry in value if entry is not None]
    if isinstance(value, dict):
        pruned = {key: _prune(member) for key, member in value.items()}
        return {key: member for key, member in pruned.items() if member not in (None, [], {})}
    return value


def _scene(scene: Object) -> Iterator[str]:
    context, description = _text(scene, "context"), _text(scene, "description")
    if context or description:
        yield "context" + _wrap(": ", context)
    yield description
    look = _object(scene, "aesthetics")
    yield _wrap("aesthetics: ", _pairs(look, style="style", mood="mood_atmosphere", color="color_scheme"))
    sound = _object(scene, "audio_baseline")
    dialogue = _object(sound, "dialogue")
    tags = dialogue.get("speaker_tags", [])
    speakers = _join(",", map(_clean, tags if isinstance(tags, list) else [tags]))
    heard = (
        _pairs(dialogue, language="language"),
        _wrap("speakers=", speakers),
        _pairs(sound, ambience="ambience"),
    )
    yield _wrap("audio: ", _join("; ", heard))

    yield _heading("subjects:", scene, "alive_subjects_static")
    for subject in _entries(scene, "alive_subjects_static"):
        name = _values(subject, "subject_id", "description", separator=" | ")
        looks = _pairs(_object(subject, "visual_attributes"), **{key: key for key in _LOOKS})
        place = _values(subject, "position", "orientation")
        yield f" - {name}{_wrap(' (', place, ')')}{_wrap(' :: ', looks)}"
    yield _heading("objects:", scene, "objects_static")
    for thing in _entries(scene, "objects_static"):
        name = _values(thing, "object_id", "description", separator=" | ")
        yield f" - {name}{_wrap(' :: ', _values(thing, 'shape_and_color', 'position'))}"


def _timeline(dynamic: Object) -> Iterator[str]:
    yield _heading("timeline:", dynamic, "timeline_segments")
    for segment in _entries(dynamic, "timeline_segments"):
        info = _object(segment, "segment_basic_info")
        yield " -" + _wrap(" ", _values(info, "timestamp_range", "segment_description", separator=" "))
        for line in _entries(_object(segment, "audio"), "dialogue_lines"):
            speaker, when = _wrap(" ", _text(line, "speaker")), _wrap(" (", _text(line, "timestamp"), ")")
            yield _wrap(f"   - dialogue{speaker}: ", _text(line, "text"), when)
        for subject in _entries(segment, "alive_subjects"):
            action = _values(_object(subject, "action"), "primary_action", "interaction", "facial_expression")
            yield _wrap(f"   - action {_text(subject, 'subject_id')}: ", action)
        for thing in _entries(segment, "objects"):
            change = _values(_object(thing, "dynamic_state"), "state_change", "motion_detail")
            yield _wrap(f"   - objects {_text(thing, 'object_id')}: ", change)


def _object(parent: Object, key: str) -> Object:
    return parent[key] if isinstance(parent.get(key), dict) else {}


def _entries(parent: Object, key: str) -> list[Object]:
    entries = parent[key] if isinstance(parent.get(key), list) else []
    return [entry for entry in entries if isinstance(entry, dict)]


def _heading(title: str, parent: Object, key: str) -> str:
    return title if isinstance(parent.get(key), list) else ""  # empty lists have been pruned


def _clean(value: object) -> str:
    return " ".join(str(value).split())


def _text(parent: Object, key: str) -> str:
    return _clean(parent.get(key, ""))


def _wrap(before: str, text: str, after: str = "") -> str:
    return before + text + after if text else ""


def _join(separator: str, items: Iterable[str]) -> str:
    return separator.join(filter(None, items))


def _values(parent: Object, *keys: str, separator: str = "; ") -> str:
    return _join(separator, (_text(parent, key) for key in keys))


def _pairs(parent: Object, **keys: str) -> str:
    return _join("; ", (_wrap(f"{label}=", _text(parent, key)) for label, key in keys.items()))
