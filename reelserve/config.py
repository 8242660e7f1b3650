"""Reads a Serve config file and checks it, without starting Ray."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from deployments.settings.service import Settings, read_settings
from deployments.settings.validation import explain
from models.errors import SetupError

DEFAULT = Path(__file__).with_name("serve_config.yaml")
IMPORT_PATHS = ("reelserve.app:build", "reelserve.app.build")
MAX_BYTES = 2**20
_NOT_PRIVATE = ("database", "storage", "storage_options", "tenants")

Config = dict[str, Any]


def read_config(path: Path | None) -> Config:
    """Without a path, it reads the config that ships with the package."""
    if path is None:
        return yaml.safe_load(DEFAULT.read_bytes())
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise SetupError(f"{path} is over {MAX_BYTES} bytes, which is too large for a Serve config")
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}".replace(' in "<byte string>",', "")) from None
    try:
        check_config(config)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    return config


def check_config(config: Any) -> None:
    from ray.serve import schema  # seconds to import
    from ray.serve.config import AutoscalingConfig

    if not isinstance(config, dict):
        raise SetupError("a Serve config is a mapping with the key `applications`")
    _check_keys(config, schema.ServeDeploySchema, "")
    try:
        schema.ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        raise SetupError(explain(error, schema.ServeDeploySchema, "key")) from None
    _check_keys(config.get("http_options"), schema.HTTPOptionsSchema, "http_options.")
    ours = application(config)
    _check_keys(ours, schema.ServeApplicationSchema, "applications.")
    for block in ours.get("deployments") or []:
        _check_keys(block, schema.DeploymentSchema, f"{block['name']}.")
        _check_keys(block.get("ray_actor_options"), schema.RayActorOptionsSchema, f"{block['name']}.")
        _check_keys(scaling := block.get("autoscaling_config"), AutoscalingConfig, f"{block['name']}.")
        try:
            AutoscalingConfig(**scaling or {})
        except ValidationError as error:
            raise SetupError(f"{block['name']}: {explain(error, AutoscalingConfig, 'key')}") from None
    settings_of(config)


def application(config: Mapping[str, Any]) -> dict[str, Any]:
    ours = [app for app in config["applications"] if app["import_path"] in IMPORT_PATHS]
    if not ours:
        raise SetupError(f"no application has the import_path {IMPORT_PATHS[0]}")
    return ours[0]


def settings_of(config: Mapping[str, Any]) -> Settings:
    return read_settings(application(config).get("args") or {})


def private_config(config: Config, data_dir: Path) -> Config:
    """The same config with its own database and storage, so that it never runs a real service's jobs.

    It has one user, so it needs no tenant's keys.
    """
    ours = copy.deepcopy(application(config))
    args = {key: value for key, value in (ours.get("args") or {}).items() if key not in _NOT_PRIVATE}
    return {"applications": [ours | {"route_prefix": "/", "args": args | {"data_dir": str(data_dir)}}]}


def _check_keys(block: Mapping[str, Any] | None, model: type[BaseModel], where: str) -> None:
    """Refuses unknown keys, which Serve would silently ignore."""
    for key in block or {}:
        if key not in model.model_fields:
            raise SetupError(f"unknown key {where}{key}; valid: {', '.join(model.model_fields)}")
