"""Takes a batch through one model's three deployments."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image
from ray.serve.handle import DeploymentHandle

from deployments.denoiser import Finished
from models.spec import Spec
from models.wire import Denoised, Frames, Sound, Step

Listener = Callable[[Step | Sound | Frames], Awaitable[None]]


@dataclass(frozen=True)
class Chain:
    text_encoder: DeploymentHandle
    denoiser: DeploymentHandle
    vae_decoder: DeploymentHandle

    @property
    def deployments(self) -> list[str]:
        return [handle.deployment_name for handle in (self.text_encoder, self.denoiser, self.vae_decoder)]

    async def run(self, specs: list[Spec], pictures: Sequence[Image], listen: Listener) -> Denoised:
        """Tells `listen` of each step, then of the sound and frames. The report's trace covers all stages."""
        calls = [self.text_encoder.encode.remote(specs)]
        try:
            if pictures:
                calls.append(self.vae_decoder.encode.remote(specs, list(pictures)))
            encoded = calls[0], calls[1] if pictures else None
            calls.append(self.denoiser.options(stream=True).denoise.remote(specs, *encoded))
            async for event in calls[-1]:
                if isinstance(event, Finished):
                    finished = event
                else:
                    await listen(event)
            trace = finished.report.trace
            calls.append(self.vae_decoder.options(stream=True).decode.remote(specs, finished.latents))
            async for part in calls[-1]:
                trace |= part.trace
                await listen(part)
            return replace(finished.report, trace=trace)
        except BaseException:
            for call in calls:  # a cancel does not travel upstream
                call.cancel()
            raise
