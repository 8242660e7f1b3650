"""Reads and writes media: input pictures and videos, their URLs, MP4 files and thumbnails."""
