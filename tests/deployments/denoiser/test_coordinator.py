"""What the coordinator does when its ranks disagree about a file of `lora_dir`."""

import asyncio
import contextvars
import pickle

import pytest

from deployments.denoiser.coordinator import Coordinator
from deployments.denoiser.run import RunOptions
from models.errors import LoraChanged
from models.spec import Spec
from models.spec.lora_file import LoraFile
from models.wire import EncodedText, Trace


class SecondRankSeesOtherBytes:
    lost = None

    def __init__(self):
        self.calls = []

    async def call(self, method, *arguments):
        self.calls.append(method)
        return [None, pickle.loads(pickle.dumps(LoraChanged("changed", "lora")))]  # as Ray would send it


def test_no_rank_starts_unless_all_hold_the_file():
    ranks = SecondRankSeesOtherBytes()
    spec = Spec(
        "a", 16, 16, 1, 1, 1, lora={"ink": 1}, lora_files=(LoraFile("ink", "ink", "ink.safetensors"),)
    )

    async def run():
        coordinator = Coordinator(ranks, contextvars.Context, paused_bytes=0)
        with pytest.raises(LoraChanged) as refusal:
            _ = [
                event
                async for event in coordinator.denoise(
                    [spec], EncodedText([], [], [], Trace()), None, RunOptions()
                )
            ]
        await coordinator.close()
        return refusal.value.param

    assert asyncio.run(run()) == "lora"
    assert ranks.calls == ["read_loras", "abandon"]
