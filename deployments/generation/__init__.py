"""Takes a request from its validated fields, through the three stages, to an MP4 or an image file."""
