import pytest

from cdpm.benchmarks.speed import engines
from cdpm.benchmarks.speed.timing import Timing

COLUMNS = ("part_detection", "feature_extraction", "total")


@pytest.fixture
def fixed_times(monkeypatch):
    """Runs each call once. A crop takes 10 ms, but in the split layout 3 crops take only 25."""

    def get_milliseconds(config, task):
        if isinstance(task, str):
            return {"trunk": 7, "backbone": 5, "selection": 0.5}[task]
        return 10 * task if config.layout == "fused" else 4 + 7 * task

    def time_once(calls, seconds):
        for call in calls.values():
            call()
        return {key: Timing(get_milliseconds(*key), 99, 1) for key in calls}

    monkeypatch.setattr(engines, "time_interleaved", time_once)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_bench_gives_table_six_and_the_fastest_engine_of_a_bundle(
    bundle, cli, fixed_times, backend
):
    result = cli("bench", bundle, "--backend", backend, "--precision", "int8", "--batch", 3, 1)
    assert {row["layout"]: [row[column] for column in COLUMNS] for row in result["table_six"]} == {
        "fused": [2, 8, 10],
        "split": [2.5, 8.5, 11],
    }
    assert [result["fastest"][size]["layout"] for size in "13"] == ["fused", "split"]
    assert [timing["median"] for timing in result["timings"]] == [10, 30, 11, 25]


def test_bench_gives_no_part_detection_for_a_model_without_a_vertical_head(
    dml_bundle, cli, fixed_times
):
    result = cli("bench", dml_bundle, "--backend", "openvino", "--precision", "fp32", "--batch", 2)
    assert [[row[column] for column in COLUMNS] for row in result["table_six"]] == [[None, 10, 10]]
    assert [timing["batch"] for timing in result["timings"]] == [2]


@pytest.mark.parametrize(
    "options", ["--peers --threads 1", "default --peers", "--device cpu", "default --plot a.png"]
)
def test_bench_refuses_an_option_that_it_would_ignore(options, cli):
    assert "takes no" in cli("bench", *options.split(), fails=True)
