import pytest

from models.cost.count import count_step
from models.cost.timing import Speeds, WeightTraffic, step_time
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.parallel.layout import ParallelLayout
from tests.released import released

ONE = ParallelLayout()


@pytest.fixture(scope="module")
def count(tmp_path_factory):
    def of(name="Wan2.1-I2V-14B-480P-Diffusers", **fields):
        family = find_family(Checkpoint.open(str(released(name, tmp_path_factory.mktemp("cost")))))
        return count_step(family, LoadOptions("cuda", "bf16"), family.card.default_spec(**fields))

    return of


@pytest.fixture(scope="module")
def wan(count):
    return count()


def seconds(step, layout=ONE, nodes=(), weights=WeightTraffic(), **speeds):  # noqa: B008
    return step_time(step, layout, Speeds(**speeds), nodes, weights).seconds


def test_scaling_against_the_times_that_lightx2v_publishes(count, wan):
    """Its README's figures for Wan2.1-I2V-14B-480P at 81 frames on H100s: with CFG, and without.

    Its attention kernel is not ours, so its time on one GPU gives the rate. The links are the defaults.
    It does not say how its eight GPUs were laid out, so both of the likely ways are held to it.
    """
    tflops = wan.flops / 5.18 / 1e12
    assert Speeds.tflops < tflops < 989  # an H100's peak
    cases = [
        (wan, ParallelLayout(cfg=2, sequence=4), 0.75),
        (wan, ParallelLayout(sequence=8), 0.75),
        (count(guidance_scale=1.0), ParallelLayout(sequence=8), 0.39),
    ]
    for step, layout, published in cases:
        predicted = seconds(step, layout, tflops=tflops)
        print(f"{layout.degrees}: {predicted:.3f} s at {tflops:.0f} TFLOP/s; published {published}")
        assert step.flops / 8 / tflops / 1e12 < predicted == pytest.approx(published, rel=0.15)


def test_one_gpu_takes_its_flops_over_its_rate(wan):
    assert seconds(wan, tflops=100) == pytest.approx(wan.flops / 100e12)


def test_on_slow_links_the_kind_that_sends_least_wins(wan):
    kinds = ("cfg", "sequence", "tensor")
    times = [seconds(wan, ParallelLayout(**{kind: 2}), link=10) for kind in kinds]
    assert seconds(wan) / 2 < times[0] < times[1] < times[2]


def test_a_ring_costs_its_link_nothing_until_attention_is_too_short_to_hide_it(wan):
    ring = ParallelLayout(ring=4)
    assert seconds(wan, ring, link=100) == pytest.approx(seconds(wan, ring, link=1000), rel=0.002)
    assert seconds(wan, ring, link=10) > 2 * seconds(wan, ring, link=100)


def test_only_the_axes_that_cross_nodes_use_the_network(wan):
    nodes = [0] * 8 + [1] * 8
    branch_on_each, ring_across = ParallelLayout(cfg=2, sequence=8), ParallelLayout(sequence=8, ring=2)
    sent = [step_time(wan, layout, Speeds(), nodes) for layout in (branch_on_each, ring_across)]
    assert sent[0].bytes_between_nodes == 2 * 16 * 21 * 60 * 104  # one prediction, in bf16
    assert sent[1].bytes_between_nodes > 500 * sent[0].bytes_between_nodes
    # All eight ranks of a node send at once, so each has an eighth of its network.
    assert seconds(wan, ring_across, nodes, network=1) == pytest.approx(
        8 * sent[1].bytes_between_nodes / 1e9, rel=0.02
    )
    assert seconds(wan, ring_across, network=1) == seconds(wan, ring_across)


def test_weights_arrive_behind_the_computation_unless_they_take_longer(wan):
    for weights in (WeightTraffic(gathered=50e9), WeightTraffic(uploaded=50e9)):
        assert seconds(wan, weights=weights) == pytest.approx(seconds(wan), rel=0.01)
        assert seconds(wan, weights=weights, link=1, host_link=1) == 50
    assert seconds(wan, weights=WeightTraffic(uploaded=500e9, mapped=True), host_link=100) == 50


def test_more_ranks_stop_helping_a_small_request(count):
    picture = count("FLUX.1-dev", width=512, height=512)
    assert seconds(picture, ParallelLayout(sequence=8, ring=8)) > seconds(picture)
