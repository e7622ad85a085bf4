from functools import partial

from cdpm.benchmarks.speed import scale
from tests.runtime.gallery.helpers import create_fake_embedder


def test_gallery_workloads_report_ratios_of_their_timings(cli, monkeypatch):
    monkeypatch.setattr(scale, "Embedder", partial(create_fake_embedder, 768))
    monkeypatch.setattr(scale, "TIMING_SECONDS", 0.01)
    monkeypatch.setattr(scale, "ROLLING_FRAME_COUNT", 10)
    measurements = cli("measure", "scale", "gallery", "--size", 500)
    assert 500 * 768 * 4 < 1e6 * measurements["file, MB"] < 2e6
    ratio = measurements["ours, 32 queries, ms"] / measurements["FAISS, 32 queries, ms"]
    assert measurements["ours / FAISS, 32 queries"] == ratio
    measurements = cli("measure", "scale", "rolling", "--size", 500)
    assert measurements["entries forgotten"] == 160


def test_evaluation_workload_keeps_the_query_ratio_of_msmt17(cli):
    assert cli("measure", "scale", "evaluation", "--size", 8200)["queries"] == 1200
