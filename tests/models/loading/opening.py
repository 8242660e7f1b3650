"""Opens a model from its config keys, as `plan` and start-up do."""

from deployments.planning.served_models import open_models
from deployments.settings.model import ModelSettings
from models.local import LocalPipeline
from tests.models.families.image_parity import request

STAGES = ("text_encoder", "denoiser", "vae_decoder")
IMAGE = request(width=16, height=16, guidance_scale=4.0, steps=2)


def opened(source, **keys):
    return open_models([ModelSettings(source=str(source), threads=1, **keys)], [])[0]


def sizes(model):
    return [model.family.memory(stage, model.load_options(on_gpu=False)).weights for stage in STAGES]


def generate(source, on_gpu=False, **keys):
    model = opened(source, **keys)
    return LocalPipeline(model.family, model.load_options(on_gpu)).generate([IMAGE])


def assert_same(output, wanted):
    assert output.steps[-1].equal(wanted.steps[-1])
    assert (output.frames == wanted.frames).all()
