"""Names the format of a file that could not be read, so that the error can tell unsupported from damaged."""

import contextlib
import io
import re
import struct

from PIL import TiffImagePlugin

# The first match wins. Each key is a regular expression for the start of a file.
PICTURES = {
    rb"\x89PNG(?!.{8}CgBI)": "PNG",
    rb"\xff\xd8\xff": "JPEG",
    rb"RIFF....WEBP": "WebP",
    rb"....ftypavi[fs]": "AVIF",
    rb"....ftyp(he[iv][cxms]|m[is]f1)": "HEIF",
    rb"GIF8": "GIF",
    rb"BM.{12}.\0\0\0": "BMP",
    rb"(II[*+]\0|MM\0[*+])(?!....CR)": "TIFF",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "JPEG 2000",
    rb"P[1-6f]\s": "PPM",
}
UNSUPPORTED = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"II\xbc": "JPEG XR",
    rb"\xff\x10\xff\x50": "JPEG XS",
    rb"\x89PNG.{8}CgBI": "Apple's CgBI variant of PNG",
    rb"\x8aMNG": "MNG",
    rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg": "SVG",
    rb"%PDF": "PDF",
    rb"%!PS|\xc5\xd0\xd3\xc6": "PostScript (EPS)",
    rb"8BPS": "Photoshop (PSD)",
    rb"gimp xcf": "GIMP (XCF)",
    rb"v/1\x01": "OpenEXR",
    rb"#\?(RADIANCE|RGBE)": "Radiance HDR",
    rb"P[7F]\s": "PAM or colour PFM",
    rb"SDPX|XPDS": "DPX",
    rb"qoif": "QOI",
    rb"DDS ": "DDS",
    rb"icns": "ICNS",
    rb"\x01\xda[\0\x01][\x01\x02]": "SGI",
    rb"\x0a[\0-\x05]\x01[\x01-\x08]": "PCX",
    rb".{128}DICM": "DICOM",
    rb"....ftypcrx |II\*\0....CR|IIR[OS]|IIU\0|FUJIFILMCCD": "camera raw",
    rb"\0\0[\x01\x02]\0[^\0]\0": "ICO",
    rb"\0(\0[\x02\x03\x0a\x0b]\0{5}|\x01[\x01\x09].{5}).{8}[\x08\x10\x18\x20]": "TGA",
    rb"\x06\x0e\x2b\x34": "MXF",
    rb"\x1f\x07\0[\x3f\xbf]": "raw DV",
    rb"\.RMF": "RealMedia",
    rb"[FCZ]WS[\x01-\x32]": "Flash (SWF)",
    rb"nut/multimedia": "NUT",
    rb"\xb7\xd8\0\x20": "WTV",
    rb"BIK|KB2": "Bink",
    rb"\0?\0\0\x01[\x06\x09\x27\x40\x46\x47\x67\xb0\xb3]|\x12\0\x0a": "a raw video stream with no container",
    rb"(\xef\xbb\xbf)?#EXTM3U|ffconcat|.*<MPD": "a playlist",
    rb"PK\x03\x04": "a ZIP archive",
    rb"(?i)\s*<(!doctype html|html)": "a web page",
}
VIDEOS = {
    rb"....(ftyp|styp|moov|mdat|wide|free)": "MP4 or MOV",
    rb"\x1a\x45\xdf\xa3": "WebM or MKV",
    rb"RIFF....AVI ": "AVI",
    rb"G.{187}G|....G.{191}G": "MPEG-TS",
    rb"\0\0\x01\xba": "MPEG-PS",
    rb"FLV\x01": "FLV",
    rb"OggS": "Ogg",
    rb"\x30\x26\xb2\x75": "ASF",
    rb"DKIF": "IVF",
    rb"YUV4MPEG2": "Y4M",
}

# How Pillow and libheif say that a header is valid but describes something that they cannot decode.
_CANNOT_DECODE = re.compile(r"unsupported|not supported|cannot handle|no decoding plugin", re.IGNORECASE)
_HEIF_CODECS = {b"vvc1": "VVC", b"avc1": "H.264", b"jpeg": "JPEG", b"j2k1": "JPEG 2000", b"unci": "raw"}
_TIFF_COMPRESSIONS = {34712: "JPEG 2000", 34887: "LERC", 34892: "lossy DNG", 50001: "WebP"}
_TIFF_COMPRESSIONS |= {50002: "JPEG XL", 52546: "JPEG XL"}

# Where MP4, Matroska, AVI and IVF name their video codec.
_CODEC_TAGS = (
    rb"hdlr.{8}vide(?:.{0,512}?stsd.{12}([ -~]{4}))?",
    rb"\x86.(V_[\w/]+)",
    rb"vids([ -~]{4})",
    rb"\ADKIF....([ -~]{4})",
)


def identify(data: bytes, signatures: dict[bytes, str]) -> str | None:
    start = data[:1024]
    return next((name for pattern, name in signatures.items() if re.match(pattern, start, re.DOTALL)), None)


def unsupported_variant(data: bytes, name: str, error: Exception) -> str | None:
    """What is unusual about a picture whose format is supported, if that is why it failed with `error`."""
    with contextlib.suppress(Exception):  # then its header is damaged
        if name == "JPEG":
            return _jpeg_variant(data)
        if name == "TIFF":
            return _tiff_variant(data)
        if name == "HEIF" and (item := re.search(b"infe\x02.{7}(%b)" % b"|".join(_HEIF_CODECS), data, re.S)):
            return f"HEIF that holds {_HEIF_CODECS[item[1]]} data"
    return f"this kind of {name} ({str(error).strip()})" if _CANNOT_DECODE.search(str(error)) else None


def codec_tag(data: bytes) -> str | None:
    """The container's own name for its video codec, which PyAV does not give if it has no decoder."""
    matches = (re.search(pattern, data, re.DOTALL) for pattern in _CODEC_TAGS)
    return next((match[1][:32].decode() for match in matches if match and match[1]), None)


def _jpeg_variant(data: bytes) -> str | None:
    position = 2
    for _ in range(1000):  # the segments before the frame header
        marker, size, bits = struct.unpack_from(">HHB", data, position)
        if marker == 0xFFF7:
            return "JPEG-LS"
        if marker & 0xFFF0 == 0xFFC0 and marker not in (0xFFC4, 0xFFC8, 0xFFCC):
            if bits != 8:
                return f"{bits}-bit JPEG"
            return "hierarchical JPEG" if marker & 4 else "arithmetic-coded JPEG" if marker & 8 else None
        position += 2 + size
    return None


def _tiff_variant(data: bytes) -> str | None:
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    compression = tags.get(TiffImagePlugin.COMPRESSION, 1)
    if compression in _TIFF_COMPRESSIONS or compression not in TiffImagePlugin.COMPRESSION_INFO:
        return f"TIFF with {_TIFF_COMPRESSIONS.get(compression, f'type {compression}')} compression"
    try:
        TiffImagePlugin.TiffImageFile(io.BytesIO(data))
    except SyntaxError as error:
        if re.search("unknown pixel mode|samples per pixel", str(error)):
            bits = tags[TiffImagePlugin.BITSPERSAMPLE]
            floats = " float" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else ""
            return f"TIFF with {len(bits)} channels of {bits[0]}-bit{floats} samples"
    return None
