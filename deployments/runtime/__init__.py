"""What all processes share: the worker thread, GPU set-up, metrics, errors and Ray's private API."""
