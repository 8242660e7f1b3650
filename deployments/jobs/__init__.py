"""The jobs behind `/v1/videos`. They are kept in a database, so they survive a restart."""
