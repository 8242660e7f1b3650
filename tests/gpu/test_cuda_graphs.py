"""`cuda_graphs`: a replayed forward pass gives the same bits as an ordinary one."""

from dataclasses import replace

import pytest
import torch

from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.gpu.cases import CASES
from tests.models.families.video_parity import family_of


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["flux", "flux2-klein", "sdxl"])
def test_default_and_listed_sizes_are_replayed_and_others_run_as_before(name, tmp_path, request):
    case = CASES[name]
    family, spec = family_of(case.save(case.form, tmp_path)), case.spec
    family.card = replace(family.card, defaults={**family.card.defaults, "width": 32, "height": 32})
    request.getfixturevalue("gpu")
    options = LoadOptions(threads=1, device="cuda", dtype="bf16")
    plain = LocalPipeline(family, options)
    graphed = LocalPipeline(family, replace(options, cuda_graphs=True, warm_sizes=((48, 32, 1),)))
    unguided = replace(spec, guidance_scale=1.0, true_cfg_scale=None, negative_prompt=None)
    requests = [
        ([spec], True),
        ([replace(unguided, prompt="a green square", noise_seed=1)], True),
        ([replace(spec, width=48), replace(spec, width=48, noise_seed=2)], True),
        ([replace(spec, height=64)], False),
    ]
    for specs, replayed in requests:
        output = graphed.generate(specs)
        assert output.trace.effective["cuda_graphs"] is replayed
        assert torch.equal(output.steps[-1], plain.generate(specs).steps[-1])
