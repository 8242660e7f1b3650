"""Released models as folders of config files, with no weights."""

import json
from pathlib import Path

CONFIGS = {path.stem: path for path in sorted((Path(__file__).parent / "data/configs").glob("*/*.json"))}
_FILES = {"model_index": "model_index.json", "scheduler": "scheduler/scheduler_config.json"}


def released(name, folder):
    """Writes the checkpoint `folder/name` and returns its path. `name` is a key of CONFIGS."""
    parts, root = json.loads(CONFIGS[name].read_text()), Path(folder) / name
    del parts["credit"]
    for part, config in parts.items():
        path = root / _FILES.get(part, f"{part}/config.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config))
    return root
