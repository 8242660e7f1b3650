"""Prints what `reelserve plan --suggest` found: two rankings, each with the config of its first layout."""

from collections.abc import Mapping, Sequence

import yaml

from reelserve.cli.console import show, show_table
from reelserve.plan.suggestions import Suggestion, Suggestions

_DEGREES = ("cfg", "sequence", "ring", "tensor")


def show_suggestions(found: Suggestions) -> None:
    request, speeds = found.request, found.speeds
    is_clip = request["num_frames"] > 1
    size = "x".join(str(request[side]) for side in ("width", "height", "num_frames")[: 2 + is_clip])
    show(f"{found.model} at {size}: {request['steps']} steps of {figure(found.flops_per_step / 1e12)} TFLOP")
    show(
        f"Assuming --tflops {speeds.tflops:g} --link-speed {speeds.link:g} "
        f"--network-speed {speeds.network:g} --host-link-speed {speeds.host_link:g}\n"
    )
    _show_ranking("Shortest wait", found.shortest_wait)
    _show_ranking(f"Most {'clips' if is_clip else 'images'} an hour", found.most_per_hour)
    if starred := next((s for s in (*found.shortest_wait, *found.most_per_hour) if "gpus" in s.keys), None):
        shares = _inline({"gpus": starred.keys["gpus"]})
        vlm = f", and a VLM's {_inline(starred.vlm_keys)}" if starred.vlm_keys else ""
        show(f"* With the other stages beside the ranks: {shares}{vlm}.")
    for note in found.notes:
        show(f"{note}.")


def _show_ranking(title: str, ranking: Sequence[Suggestion]) -> None:
    show(title, style="bold")
    rows = [
        (
            *(each.keys[f"{name}_parallel"] for name in _DEGREES),
            str(each.keys["shard_weights"]).lower(),
            f"{each.replicas}{'*' * ('gpus' in each.keys)}",
            each.offload["denoiser"],
            figure(each.step.seconds),
            figure(each.wait_seconds),
            figure(each.per_hour),
        )
        for each in ranking
    ]
    figures = [f">{name}" for name in _DEGREES]
    show_table([*figures, "shard", ">replicas", "offload", ">step s", ">wait s", ">/hour"], rows)
    first = ranking[0]
    show("# For the first row, in the model's entry:")
    show(_yaml(first.keys))
    if first.vlm_keys:
        show(f"# In each VLM's entry that has no gpus and no url:\n{_yaml(first.vlm_keys)}")
    show(f"# Under deployments:\n{_yaml([first.deployment])}\n")


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False).rstrip()


def _inline(keys: Mapping[str, object]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=True, width=200).strip()[1:-1]


def figure(value: float) -> str:
    """Three digits, since a model knows no more."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
