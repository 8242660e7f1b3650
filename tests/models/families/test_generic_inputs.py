"""Pipelines that can take, or that need, an input which a request cannot send."""

import json

import pytest
from diffusers import FluxKontextPipeline

from models.errors import Refused, SetupError
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.models.families.image_parity import open_family, request, stock
from tests.models.parity import assert_matches
from tests.tiny.flux import save_flux


def test_kontext_makes_the_size_that_is_asked_for_from_text_alone(saved, tmp_path):
    pipeline = FluxKontextPipeline.from_pretrained(saved(save_flux, "dev"))
    pipeline.save_pretrained(tmp_path)
    spec = request(width=24, height=16, guidance_scale=2.5, true_cfg_scale=1.0)
    ours = LocalPipeline(open_family(tmp_path, "generic"), LoadOptions(threads=1))
    assert_matches(ours.generate([spec]), *stock(pipeline, spec, max_area=24 * 16))
    with pytest.raises(Refused, match="max_area fixes width x height at 256"):
        open_family(tmp_path, "generic", arguments={"max_area": 256}).review(spec)


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        ("StableDiffusionGLIGENPipeline", "needs gligen_phrases and gligen_boxes"),
        ("StableDiffusionGLIGENTextImagePipeline", "from text alone"),
        ("LTX2HDRPipeline", "from text alone"),
        ("QwenImageEditInpaintPipeline", "from text alone"),
    ],
)
def test_one_that_needs_an_input_is_refused_at_start_up(tmp_path, pipeline, words):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    with pytest.raises(SetupError, match=words):
        open_family(tmp_path)
