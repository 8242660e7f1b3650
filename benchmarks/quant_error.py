"""The error of each `quant` on the demo's trained weights: python -m benchmarks.quant_error

It uses a GPU if there is one, and otherwise the tests' stand-in.
"""

from statistics import median

import numpy as np

from models import demo
from models.loading.checkpoint import Checkpoint
from models.loading.options import QUANTS, LoadOptions
from models.local import LocalPipeline
from tests.gpu.devices import any_gpu
from training.clips import COLOURS


def main() -> None:
    family = demo.open_family(Checkpoint.open(str(demo.FOLDER)), {})
    specs = [
        family.card.default_spec(f"a {colour} circle moving left", noise_seed=seed, step_dump=True)
        for seed, colour in enumerate(COLOURS)
    ]
    exact = LocalPipeline(family, LoadOptions()).generate(specs)
    with any_gpu():
        for quant in (None, *QUANTS):
            output = LocalPipeline(family, LoadOptions("cuda", "bf16", quant=quant)).generate(specs)
            pairs = zip(output.steps[-1], exact.steps[-1], strict=True)
            errors = [float((got - want).norm() / want.norm()) for got, want in pairs]
            squared = ((output.frames.astype(float) - exact.frames) ** 2).mean(axis=(1, 2, 3, 4))
            psnr = 10 * np.log10(255**2 / squared)
            print(
                f"{quant or 'bf16':13} {len(specs)} clips: median error {median(errors):.1%}, "
                f"PSNR {np.median(psnr):.1f} dB (least {psnr.min():.1f})"
            )


if __name__ == "__main__":
    main()
