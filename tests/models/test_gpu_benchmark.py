from benchmarks import gpu


def test_it_runs_and_agrees_with_stock():
    figures = gpu.main()
    assert figures["float32 error"] < 1e-4 < figures["our bf16 error"]
