import pytest

from cdpm import CdpmError, Embedder
from cdpm.export.verify import verify_graphs
from cdpm.runtime.bundle import open_model
from tests.export.helpers import keep_graphs
from tests.tampering import shuffle_kernel


@pytest.mark.parametrize(
    ("pattern", "precision", "layout"),
    [
        ("fused-int8-cpu-*", "int8", "fused"),
        ("part4-fp16-*", "fp16", "split"),
        ("trunk-fp32-*", "fp32", "split"),
    ],
)
def test_verification_and_self_check_detect_wrong_weights(bundle_copy, pattern, precision, layout):
    shuffle_kernel(bundle_copy, pattern, 3 if precision == "int8" else -1)
    for backend in ("openvino", "onnxruntime"):
        with pytest.raises(CdpmError, match="failed its self-check"):
            Embedder(bundle_copy, backend=backend, precision=precision, layout=layout)
    verification_results = verify_graphs(
        open_model(bundle_copy), precisions=[precision], layouts=[layout]
    )
    assert [result.note for result in verification_results if result.metrics.problem] == [""]


def test_auto_skips_wrong_precision_and_verify_fails(bundle_copy, cli, caplog):
    shuffle_kernel(keep_graphs(bundle_copy, role="fused"), "fused-int8-cpu-*")
    assert Embedder(bundle_copy).precision == "fp32"
    assert "self-check" in caplog.text
    assert "2 of 8 checks failed" in cli("verify", bundle_copy, fails=True)


def test_torch_backend_does_not_hide_bundle_whose_graphs_are_all_wrong(bundle_copy):
    shuffle_kernel(bundle_copy, "fused-*")
    with pytest.raises(CdpmError, match="failed its self-check"):
        Embedder(bundle_copy, layout="fused")


def test_verify_on_user_crops(bundle, dml_bundle, market, cli):
    checks = cli("verify", dml_bundle, "--images", market / "query")["checks"]
    assert {check["backend"] for check in checks} == {"openvino", "onnxruntime", "torch"}
    assert "was not exported from" in cli("verify", dml_bundle, "--checkpoint", bundle, fails=True)
