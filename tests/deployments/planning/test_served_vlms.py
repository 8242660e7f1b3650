import pytest

from deployments.planning.hardware import Node
from deployments.planning.placement import plan
from deployments.planning.served_models import open_models
from deployments.planning.served_vlms import CPU_MODEL, open_vlms
from deployments.settings.service import read_settings
from models.errors import SetupError


def opened(nodes, model=None, **args):
    settings = read_settings({"models": [{"source": "demo", **(model or {})}], **args})
    (demo,) = open_models(settings.models, nodes)
    shares = plan([(demo.settings, demo.card)], nodes, len(settings.vlm))
    return open_vlms(settings.vlm, nodes, shares, ["demo"]), shares.models[0]


@pytest.mark.parametrize(
    ("node", "source"),
    [
        (Node("a", 0), CPU_MODEL),
        (Node("a", 1, 8), CPU_MODEL),
        (Node("a", 1, 24), "Qwen/Qwen3.5-2B"),
        (Node("a", 1, 80), "Qwen/Qwen3.5-4B"),
    ],
)
def test_auto_goes_by_the_hardware_and_shares_one_gpu(node, source):
    (vlm,), chain = opened([node])
    assert (vlm.source, vlm.gpus > 0) == (source, node.gpus > 0)
    assert source in vlm.reason
    assert vlm.gpus + chain.text_encoder + chain.denoiser + chain.vae_decoder <= node.gpus + 1e-9


def test_with_no_gpu_left_auto_takes_the_cpu_and_a_share_is_refused():
    nodes, full = [Node("a", 2, 80)], {"gpus": {"text_encoder": 0.5, "denoiser": 1, "vae_decoder": 0.5}}
    (vlm,), _ = opened(nodes, full)
    assert (vlm.source, vlm.gpus) == (CPU_MODEL, 0)
    with pytest.raises(SetupError, match=r"vlm\.gpus: 0\.2 does not fit"):
        opened(nodes, full, vlm={"gpus": 0.2})


def test_one_a_list_or_null():
    def names(vlm):
        return [model.name for model in opened([Node("a", 0)], vlm=vlm)[0]]

    assert names(None) == []
    assert names({"source": "org/one"}) == ["one"]
    assert names([{"source": "/models/one/"}, {"source": "org/one", "name": "two"}]) == ["one", "two"]


def test_gpus_still_to_come_need_no_vlm_key_but_refuse_auto():
    assert opened(None)[0][0].gpus > 0
    with pytest.raises(SetupError, match="wait_for_resources"):
        opened(None, vlm={"source": "auto"})


@pytest.mark.parametrize(
    ("vlm", "message"),
    [
        ({"sauce": "a"}, "did you mean source"),
        ({"name": "demo"}, "two models are called 'demo'"),
        ([{}, {}], "two models"),
        ({"revision": "main"}, "name it in vlm.source"),
    ],
)
def test_refusals(vlm, message):
    with pytest.raises(SetupError, match=message):
        opened([Node("a", 0)], vlm=vlm)
