"""What `source` may be, and what is said about the things that it may not."""

import json
import shutil

import pytest

from models.errors import SetupError
from models.loading.hub_url import parse_hub_url
from tests.models.loading.opening import assert_same, generate, opened, sizes
from tests.tiny.sd import save_sd

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


@pytest.fixture(scope="module")
def folder(saved):
    return saved(save_sd, "sd1")


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps(content))
    return root


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("https://huggingface.co/org/model", ("org/model", None, "")),
        (" https://www.huggingface.co/org/model/?library=diffusers#use ", ("org/model", None, "")),
        ("hf.co/org/model/tree/v1/sub/", ("org/model", "v1", "sub")),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F3", ("org/model", "refs/pr/3", "")),
        ("https://hf.co/org/model/resolve/main/a%20b.gguf?download=true", ("org/model", "main", "a b.gguf")),
        ("hf://org/model@v1/vae/x.safetensors", ("org/model", "v1", "vae/x.safetensors")),
        ("org/model", None),
        ("/models/huggingface.co/x", None),
    ],
)
def test_hub_urls(url, location):
    assert parse_hub_url(url) == location


@pytest.mark.parametrize("url", ["https://example.invalid/models/1?token=secret", "hf://datasets/org/data"])
def test_other_urls_are_to_be_downloaded(url):
    with pytest.raises(SetupError, match="download the file") as caught:
        opened(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("end", ["", "/tree/main", "/blob/main/model_index.json", "/blob/main/README.md"])
def test_a_url_is_the_same_model_as_its_id(hub, folder, end):
    commit = hub.add("org/tiny", folder)
    model = opened(f"https://huggingface.co/org/tiny{end}")
    assert (model.name, model.family.checkpoint) == ("tiny", opened("org/tiny").family.checkpoint)
    assert model.family.checkpoint.revision == commit


def test_a_urls_revision_and_subfolder_apply(hub, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "repo/models/small")
    commit, url = hub.add("org/many", tmp_path / "repo", "v2"), "hf.co/org/many/tree/v2/models/small"
    model = opened(url, revision="v2")
    assert (model.name, model.family.checkpoint.revision) == ("small", commit)
    assert sizes(model) == sizes(opened(folder)) and not hub.weights_downloaded()
    assert_same(generate(url), generate(folder))
    for source, words in [("models", "subfolders: small"), ("models/small/unet", "one part of a pipeline")]:
        with pytest.raises(SetupError, match=words):
            opened(f"hf.co/org/many/tree/v2/{source}")
    with pytest.raises(SetupError, match="names the revision 'v2', but revision is 'v3'"):
        opened(url, revision="v3")
    hub.go_offline()
    assert_same(generate(url), generate(folder))


def test_a_cache_folder_and_an_index_file_stand_for_their_checkpoint(folder, tmp_path):
    cache = tmp_path / "models--org--tiny"
    old, new = (shutil.copytree(folder, cache / "snapshots" / (digit * 40)) for digit in "12")
    with pytest.raises(SetupError, match=f"valid revisions: {old.name}, {new.name}"):
        opened(cache)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(new.name)
    assert (opened(cache).name, opened(cache).family.checkpoint.source) == ("tiny", str(new))
    assert opened(cache, revision=old.name).family.checkpoint.source == str(old)
    model = opened(folder / "model_index.json")
    assert (model.name, model.family.checkpoint) == (folder.name, opened(folder).family.checkpoint)


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("Wan2.2-TI2V-5B", {"Wan2.2_VAE.pth": 0}, r"Wan-AI/Wan2\.2-TI2V-5B-Diffusers"),
        ("renamed", {"config.json": {"model_type": "t2v", "dim": 1536}}, r"Wan2\.1-T2V-1\.3B-Diffusers"),
        ("Wan2.2-TI2V-5B-GGUF", {"wan-Q8_0.gguf": 0}, "wan-Q8_0.gguf.* `components`"),
        ("style", {"pytorch_lora_weights.safetensors": 0}, "looks like a LoRA.* `loras`"),
        ("chat", {"config.json": {"architectures": ["Gemma"]}}, "`vlm`"),
        ("empty", {"README.md": 0}, "has no model_index.json; give a complete checkpoint"),
    ],
)
def test_another_layout_says_what_to_give(hub, tmp_path, on_hub, name, files, words):
    hub.add(f"org/{name}", write(tmp_path / name, files))
    with pytest.raises(SetupError, match=words):
        opened(f"org/{name}" if on_hub else tmp_path / name)


def test_a_diffusers_twin_is_found_on_the_hub_or_known_by_name(hub, folder, tmp_path):
    hub.add("org/new", write(tmp_path / "new", {"dit.pth": 0}))
    hub.add("org/new-Diffusers", folder)
    with pytest.raises(SetupError, match="set source to org/new-Diffusers"):
        opened("org/new")
    hub.go_offline()
    with pytest.raises(SetupError, match=r"Wan-AI/Wan2\.2-T2V-A14B-Diffusers"):
        opened("Wan-AI/Wan2.2-T2V-A14B")


@pytest.mark.parametrize(
    "name", ["unet/diffusion_pytorch_model.safetensors", "tokenizer/tokenizer.json", "vae/config.json"]
)
def test_a_git_lfs_pointer_is_named(folder, tmp_path, name):
    clone = shutil.copytree(folder, tmp_path / "clone")
    (clone / name).write_text(POINTER)
    with pytest.raises(SetupError, match=f"{name} is a Git LFS pointer"):
        opened(clone)


def test_an_index_may_use_the_old_names_of_classes(saved, tmp_path):
    checked = saved(save_sd, "sd1", flag_above=2.0)
    old = shutil.copytree(checked, tmp_path / "old")
    index = json.loads((old / "model_index.json").read_text())
    extractor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 8, "crop_size": 8}
    index["feature_extractor"] = ["transformers", "CLIPFeatureExtractor"]
    write(old, {"model_index.json": index, "feature_extractor/preprocessor_config.json": extractor})
    output = generate(old)
    assert output.trace.effective["safety_checker"] is True
    assert_same(output, generate(checked))
