"""What the service's processes share: the worker thread, metrics, errors and Ray's private API."""
