from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.generation.report import stage_ms
from models.wire import Span


def test_overlap_counts_once_and_gaps_are_queue():
    spans = [
        Span("text_encode", 1, 3),
        Span("image_encode", 2, 4),
        Span("denoise", 5, 7),
        Span("denoise", 6, 8),
    ]
    assert stage_ms(spans, 0, 8) == {
        "queue": 2000,
        "text_encode": 1500,
        "image_encode": 1500,
        "denoise": 3000,
    }


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(-5, 15), st.floats(0, 10)), max_size=8))
def test_the_stages_add_up_to_the_wall_time_whatever_the_clocks(spans):
    timings = stage_ms([Span(stage, start, start + length) for stage, start, length in spans], 0, 10)
    assert min(timings.values()) >= 0
    assert 9999.99 < sum(timings.values()) <= 10000.000001
