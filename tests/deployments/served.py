"""Models as the builder makes them, without Ray."""

from deployments.planning.served_models import open_models
from deployments.settings.service import read_settings


def model(nodes=(), **settings):
    return open_models(read_settings({"models": [{"source": "demo", **settings}]}).models, nodes)[0]
