import re

import pytest
import yaml
from fastapi import FastAPI
from fastapi.testclient import TestClient

from deployments.backends.local import LocalBackend
from deployments.generation.service import GenerationService
from deployments.ingress.middleware.errors import add_error_handlers
from deployments.ingress.schemas.clips import ClipFields
from deployments.ingress.uploads import Uploads
from deployments.settings.model import ModelSettings
from deployments.settings.service import Settings, read_settings
from models.demo import FOLDER
from models.loading.checkpoint import Checkpoint
from tests.manual import PAGES, ROOT, examples

TOP_FOLDERS = "benchmarks|cluster|deployments|docs|models|reelserve|tests|training|.ci"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_paths_and_modules_exist(page):
    text = page.read_text()
    paths = re.findall(rf"(?<![\w./-])(?:{TOP_FOLDERS})/[\w./-]*[\w/]", text)
    assert not [path for path in paths if not (ROOT / path).exists()]
    modules = [ROOT / name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", text)]
    assert not [module for module in modules if not (module.is_dir() or module.with_suffix(".py").exists())]
    files = {path.name for folder in TOP_FOLDERS.split("|") for path in (ROOT / folder).rglob("*.py")}
    assert set(re.findall(r"`(\w+\.py)`", text)) <= files


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(PAGES) - listed == {index, ROOT / "README.md"}


@pytest.mark.parametrize(
    ("model", "page"), [(Settings, "configuration"), (ModelSettings, "configuration"), (ClipFields, "api")]
)
def test_every_key_and_field_is_described(model, page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert not [name for name in model.model_fields if f"`{name}`" not in text]


def test_config_examples_are_valid():
    configs = [yaml.safe_load(code) for page in PAGES for _, code in examples(page, "yaml")]
    whole = [config["applications"][0]["args"] for config in configs if "applications" in config]
    entries = [{"models": config} for config in configs if isinstance(config, list) and "source" in config[0]]
    assert whole and entries
    assert all(read_settings(args).models for args in whole + entries)


def test_the_example_family_opens():
    module = {}
    for _, code in examples(ROOT / "docs/new-family.md", "python"):
        exec(code, module)
    assert module["open_family"](Checkpoint(str(FOLDER)), {"steps": 2}).card.defaults["steps"] == 2


def test_the_example_route_answers():
    ((_, code),) = examples(ROOT / "docs/extending.md", "python")
    exec(code, module := {})
    backend = LocalBackend(read_settings({"models": [{"source": "demo"}], "vlm": None}))
    app = FastAPI()
    app.state.uploads = Uploads()
    add_error_handlers(app)
    app.include_router(module["router"](GenerationService(backend.models, [], backend, max_queue=1)))
    client = TestClient(app)
    assert client.post("/v1/resolve", json={"prompt": "a red circle"}).json()["spec"]["num_frames"] == 17
    assert client.post("/v1/resolve", json={"prompt": "a red circle", "width": 7}).status_code == 400
