"""Tells a video from a picture, to choose how a file is sent."""

import io


def is_video(data: bytes) -> bool:
    """Judges by content, not by name. An unknown format is sent as a video, and the service refuses it."""
    import pillow_heif
    from PIL import Image

    pillow_heif.register_heif_opener()
    try:
        with Image.open(io.BytesIO(data)) as picture:
            # A TIFF's pages and a phone photo's extra pictures also count as frames in Pillow.
            animates = picture.format in ("GIF", "PNG", "WEBP", "AVIF")
            moving = animates and getattr(picture, "is_animated", False)
            return moving or picture.format == "MPEG"
    except Image.DecompressionBombError:
        return False
    except OSError:
        return True
