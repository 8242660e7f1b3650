"""Reads the metadata that Pillow does not report: PNG and AVIF colour, and AVIF crops."""

import struct

from PIL import Image

from deployments.media.colour import BT709, SRGB, ColourSpace, is_gamut

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MAX_HEADER_PARTS = 10_000  # chunks or boxes to look through, so that millions of empty ones cost nothing


def colour_space(picture: Image.Image, data: bytes) -> ColourSpace:
    """The colour space that a browser would use. `picture` is `data`, opened by Pillow."""
    info = picture.info
    if picture.format == "PNG" and (cicp := _png_cicp(data)):
        return ColourSpace.from_cicp(cicp[0], cicp[1], full_range=bool(cicp[3]))
    if profile := info.get("icc_profile"):
        return ColourSpace(icc_profile=profile)
    if picture.format == "PNG" and "srgb" not in info and (gamma := info.get("gamma")):
        primaries = tuple(info.get("chromaticity", ()))
        # Many programs write a gamma of 1/2.2 to mean sRGB.
        return ColourSpace(
            "srgb" if abs(gamma * 2.2 - 1) < 0.05 else 1 / gamma, primaries if is_gamut(primaries) else BT709
        )
    if nclx := info.get("nclx_profile"):  # HEIF
        return ColourSpace.from_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if picture.format == "AVIF":
        for kind, body in _primary_item_properties(data):
            if kind == b"colr" and body[:4] == b"nclx":
                return ColourSpace.from_cicp(*struct.unpack_from(">HH", body, 4))
    return SRGB


def crop_box(picture: Image.Image, data: bytes) -> Box | None:
    """An AVIF's clean aperture (`clap`), which applies before rotation. libheif crops HEIF itself."""
    clap = dict(_primary_item_properties(data)).get(b"clap") if picture.format == "AVIF" else None
    if clap is None:
        return None
    numbers = struct.unpack_from(">IIIIiIiI", clap)
    if not all(numbers[1::2]):
        return None
    width, height, right, down = (a / b for a, b in zip(numbers[0::2], numbers[1::2], strict=True))
    # The offsets are from the picture's centre to the crop's.
    left, top = int((picture.width - width) / 2 + right), int((picture.height - height) / 2 + down)
    box = left, top, left + round(width), top + round(height)
    fits = 0 <= left < box[2] <= picture.width and 0 <= top < box[3] <= picture.height
    return box if fits else None  # browsers ignore an invalid crop too


def _png_cicp(data: bytes) -> bytes | None:
    position = 8
    for _ in range(_MAX_HEADER_PARTS):
        size, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"cICP" and size == 4:
            return data[position + 8 : position + 12]
        if kind in (b"IDAT", b"fdAT", b"IEND"):
            break
        position += 12 + size
    return None


def _primary_item_properties(data: bytes) -> list[tuple[bytes, memoryview]]:
    """The property boxes of the main picture, and not of its thumbnail or alpha (ISO/IEC 23008-12)."""
    meta = dict(_boxes(dict(_boxes(memoryview(data))).get(b"meta", memoryview(b""))[4:]))
    if b"pitm" not in meta or b"iprp" not in meta:
        return []
    primary = int.from_bytes(meta[b"pitm"][4:8])
    tables = _boxes(meta[b"iprp"])
    properties = _boxes(dict(tables)[b"ipco"])
    for ipma in (body for kind, body in tables if kind == b"ipma"):
        id_size, index_size = 4 if ipma[0] else 2, 2 if ipma[3] & 1 else 1
        position = 8
        while position + id_size < len(ipma):
            item, count = int.from_bytes(ipma[position : position + id_size]), ipma[position + id_size]
            start = position + id_size + 1
            position = start + count * index_size
            if item == primary:
                # An index counts from 1, and its top bit says whether the property is essential.
                indices = (
                    int.from_bytes(ipma[at : at + index_size]) % (1 << 8 * index_size - 1)
                    for at in range(start, position, index_size)
                )
                return [properties[index - 1] for index in indices if 0 < index <= len(properties)]
    return []


def _boxes(data: memoryview) -> list[tuple[bytes, memoryview]]:
    """The type and body of each ISO base media file format box in `data`."""
    boxes = []
    for _ in range(_MAX_HEADER_PARTS):
        if len(data) < 8:
            break
        size, kind = struct.unpack_from(">I4s", data)
        header, size = (16, int.from_bytes(data[8:16])) if size == 1 else (8, size or len(data))
        boxes.append((kind, data[header:size]))
        data = data[max(size, header) :]
    return boxes
