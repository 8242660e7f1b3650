"""What a file's metadata says about where it came from, and saving a still picture with that."""

import hashlib
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import escape

from PIL import Image, PngImagePlugin

SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"

# XML forbids these even when escaped, UTF-8 has no surrogates, and a NUL ends a tag in FFmpeg.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_MODEL_CHARACTERS = 1000  # so that the model always fits in a JPEG's first segment
_NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
}
_JPEG_XMP_BYTES = 65_400  # a segment holds 65,533, with its own header


@dataclass(frozen=True)
class Provenance:
    model: str
    prompt: str | None = None

    @property
    def comment(self) -> str:
        return f"AI-generated with reelserve by the model {self._model}"

    @property
    def description(self) -> str | None:
        """The prompt, with U+FFFD for each character that metadata cannot hold."""
        return _writable(self.prompt) if self.prompt else None

    def xmp(self) -> bytes:
        return _packet(self._origin_xml() + self._prompt_xml())

    @property
    def _model(self) -> str:
        return _writable(self.model[:_MAX_MODEL_CHARACTERS])

    def _origin_xml(self) -> str:
        comment = _element("rdf:li", self.comment, ' xml:lang="x-default"')
        return (
            _element("Iptc4xmpExt:DigitalSourceType", SOURCE_TYPE)
            + _element("Iptc4xmpExt:AISystemUsed", self._model)
            + _element("xmp:CreatorTool", "reelserve")
            + f"<dc:description><rdf:Alt>{comment}</rdf:Alt></dc:description>"
        )

    def _prompt_xml(self) -> str:
        prompt = self.description
        return _element("Iptc4xmpExt:AIPromptInformation", prompt) if prompt else ""


def save_picture(
    image: Image.Image, path_or_file: Path | IO[bytes], format_name: str, quality: int, tags: Provenance
) -> None:
    """`format_name` is png, jpeg or webp. A PNG is lossless, whatever the quality."""
    options: dict[str, Any]
    if format_name == "png":
        options = {"compress_level": 1, "pnginfo": _png_text(tags)}
    elif format_name == "jpeg":
        options = {"quality": quality, "comment": tags.comment.encode(), **_jpeg_xmp(tags)}
    elif format_name == "webp":
        options = {"quality": quality, "xmp": tags.xmp()}
    else:
        raise ValueError(f"a picture is saved as png, jpeg or webp, not {format_name}")
    image.save(path_or_file, format_name, **options)


def _png_text(tags: Provenance) -> PngImagePlugin.PngInfo:
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", tags.comment)
    if tags.description:
        text.add_text("Description", tags.description)
    text.add_itxt("XML:com.adobe.xmp", tags.xmp())
    return text


def _jpeg_xmp(tags: Provenance) -> dict[str, bytes]:
    """A prompt that is too long for one segment goes in Extended XMP, which spans several."""
    if len(whole := tags.xmp()) <= _JPEG_XMP_BYTES:
        return {"xmp": whole}
    extension = _document(tags._prompt_xml()).encode()
    digest = hashlib.md5(extension, usedforsecurity=False).hexdigest().upper()
    standard = _packet(tags._origin_xml() + _element("xmpNote:HasExtendedXMP", digest))
    # Pillow would write its `xmp` after these, and some readers look only at the first segment.
    bodies = [b"http://ns.adobe.com/xap/1.0/\0" + standard]
    for start in range(0, len(extension), _JPEG_XMP_BYTES):
        place = digest.encode() + struct.pack(">II", len(extension), start)
        part = extension[start : start + _JPEG_XMP_BYTES]
        bodies.append(b"http://ns.adobe.com/xmp/extension/\0" + place + part)
    return {"extra": b"".join(b"\xff\xe1" + struct.pack(">H", 2 + len(body)) + body for body in bodies)}


def _writable(text: str) -> str:
    return _UNWRITABLE.sub("\ufffd", text)


def _element(name: str, text: str, attributes: str = "") -> str:
    escaped = escape(text, {"\r": "&#13;"})  # a parser would turn a bare one into a line feed
    return f"<{name}{attributes}>{escaped}</{name}>"


def _document(properties: str) -> str:
    namespaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in _NAMESPACES.items())
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" {namespaces}>{properties}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    )


def _packet(properties: str) -> bytes:
    """The id is the constant by which scanners find XMP in any file."""
    start = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    return f'{start}{_document(properties)}<?xpacket end="r"?>'.encode()
