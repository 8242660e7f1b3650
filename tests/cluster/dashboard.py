import json
import re
from pathlib import Path

import promql_parser

DASHBOARD = json.loads((Path(__file__).parents[2] / "cluster/grafana.json").read_text())


def series_and_labels():
    """Each panel's series, with the labels that it filters by, groups by or shows."""
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        query = target["expr"].replace("$__rate_interval", "1m")
        promql_parser.parse(query)
        [series] = re.findall(r"\bray_\w+", query)
        grouped = set(re.search(r"by \((.*?)\)", query)[1].split(", "))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped
        yield series, grouped | set(re.findall(r"(\w+)=~", query))
