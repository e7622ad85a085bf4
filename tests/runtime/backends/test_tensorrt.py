"""Engine builds with the real TensorRT-RTX; the back end's handling of plans, on the fake."""

import gc
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from cdpm import CdpmError, Embedder
from cdpm.runtime.backends.scheduling import BatchLimits
from cdpm.runtime.backends.tensorrt.builder import EngineBuilder, create_plan_spec
from cdpm.runtime.backends.tensorrt.cropper import create_crop_plan_spec
from cdpm.runtime.bundle import open_model
from cdpm.runtime.cache import Cache
from cdpm.runtime.manifest import LAYOUTS
from tests import fakes
from tests.fakes import tensorrt_module

FUSED = {"backend": "tensorrt", "precision": "fp32", "layout": "fused"}


@pytest.mark.parametrize(
    ("model", "precision"), [("dml_bundle", "fp32"), ("bundle", "fp16"), (None, "int8")]
)
def test_tensorrt_rtx_builds_the_fused_trunk_and_part_graphs(model, precision, request):
    builder = EngineBuilder(pytest.importorskip("tensorrt_rtx"), (8, 9), None)
    artifact = open_model(model and request.getfixturevalue(model))
    graphs = [
        g for layout in LAYOUTS for g in artifact.graphs("tensorrt", precision, layout, None)[:2]
    ]
    assert len(graphs) == (1 if model == "dml_bundle" else 3)
    for graph in graphs:
        spec = create_plan_spec(artifact, graph, max_batch=4)
        assert len(builder.build_plan(spec.onnx_path, spec.profile)) > 10_000


def test_tensorrt_rtx_builds_the_crop_graph():
    builder = EngineBuilder(pytest.importorskip("tensorrt_rtx"), (8, 9), None)
    spec = create_crop_plan_spec((192, 64))
    assert len(builder.build_plan(spec.onnx_path, spec.profile)) > 10_000


def test_tensorrt_rtx_refuses_the_cpus_int8_graph(bundle, fresh_cache):
    builder = EngineBuilder(pytest.importorskip("tensorrt_rtx"), (8, 9), None)
    model = open_model(bundle)
    with pytest.raises(CdpmError, match="could not"):
        builder.rebuild_plan(model, model.graphs("cpu", "int8", "fused", None)[0], 4)


def test_auto_selects_the_gpu_and_builds_once(bundle, device, fresh_cache):
    initial_paths = sorted(bundle.iterdir())
    with Embedder(bundle) as embedder:
        assert (embedder.backend, embedder.precision, embedder.device) == (
            "tensorrt",
            "int8",
            "cuda:0",
        )
    Embedder(bundle).close()
    assert (device.counts["builds"], device.get_context_depth()) == (1, 0)
    assert sorted(bundle.iterdir()) == initial_paths  # So a read-only bundle serves too.
    assert Embedder(bundle, device="cpu").backend == "openvino"


def test_engine_that_builds_but_is_wrong_is_never_used(bundle, device, caplog):
    device.failing_calls.add("fused-int8")
    assert Embedder(bundle, layout="fused").precision == "fp16"
    assert "failed its self-check" in caplog.text
    with pytest.raises(CdpmError, match="self-check"):
        Embedder(bundle, precision="int8", backend="tensorrt", layout="fused")


@pytest.mark.parametrize("change", [{"version": "11.1.0"}, {"name": "Another GPU"}])
def test_another_tensorrt_or_gpu_gets_its_own_engine(bundle, device, monkeypatch, change):
    Embedder(bundle, **FUSED).close()
    other_device = fakes.install_fake_gpu(monkeypatch, **change)
    Embedder(bundle, **FUSED).close()
    assert other_device.counts["builds"] == 1


@pytest.mark.parametrize("capturable", [True, False])
def test_tensorrt_rtx_serves_too(bundle, embedder, figures, fresh_cache, monkeypatch, capturable):
    device = fakes.install_fake_gpu(monkeypatch, version="1.7.1", rtx=True)
    device.failing_calls |= set() if capturable else {"is_stream_capturable"}
    with Embedder(bundle, **FUSED) as tensorrt_embedder:
        assert tensorrt_embedder.embed(figures[:3]) == pytest.approx(
            embedder.embed(figures[:3]), abs=1e-4
        )
    assert (bool(device.counts["graph launches"]), device.count_leaks(), device.faults) == (
        capturable,
        0,
        [],
    )


def test_old_tensorrt_is_refused(bundle, device, monkeypatch):
    fakes.install_fake_gpu(monkeypatch, version="8.6.2")
    with pytest.raises(CdpmError, match=r"8\.6\.2 is not supported"):
        Embedder(bundle, backend="tensorrt")


def test_damaged_engine_is_rebuilt_with_the_timing_cache(bundle, device, fresh_cache):
    Embedder(bundle, **FUSED).close()
    (path,) = fresh_cache.rglob("*.engine")
    path.write_bytes(path.read_bytes()[:-5])
    Embedder(bundle, **FUSED).close()
    assert device.counts["builds"] == 2
    assert device.counts["timing cache bytes"] > 0


def test_failed_build_is_remembered_until_cdpm_build(bundle, device, cli):
    device.failing_calls.add("build_serialized_network")
    for _ in range(2):
        with pytest.raises(CdpmError, match=r"could not build.*cdpm build"):
            Embedder(bundle, **FUSED)
    device.failing_calls.clear()
    with pytest.raises(CdpmError, match="An earlier TensorRT build"):
        Embedder(bundle, **FUSED)
    assert device.counts["builds"] == 1
    cli("build", bundle, "--precision", "fp32", "--layout", "fused")
    Embedder(bundle, **FUSED).close()
    assert device.counts["builds"] == 2


@pytest.mark.parametrize(("is_killed", "expected_build_count"), [(True, 0), (False, 1)])
def test_two_killed_builds_count_as_a_failure_but_interrupts_do_not(
    bundle, device, monkeypatch, is_killed, expected_build_count
):
    remove = Cache.remove
    with monkeypatch.context() as patch:
        patch.setattr(EngineBuilder, "build_plan", MagicMock(side_effect=KeyboardInterrupt))
        if is_killed:  # A killed process runs no clean-up.
            patch.setattr(
                Cache, "remove", lambda *arguments, keep=None: keep and remove(*arguments, keep)
            )
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                Embedder(bundle, **FUSED)
    with pytest.raises(CdpmError, match="out of memory") if is_killed else nullcontext():
        Embedder(bundle, **FUSED).close()
    assert device.counts["builds"] == expected_build_count


def test_concurrent_starts_build_once(bundle, device):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: Embedder(bundle, **FUSED).close(), range(3)))
    assert device.counts["builds"] == 1


def test_unwritable_cache_still_serves(bundle, device, fresh_cache, figures):
    fresh_cache.write_text("a file, where a directory should be")
    assert Embedder(bundle, **FUSED).embed(figures[:2]).shape[0] == 2


@pytest.mark.parametrize(
    ("plan_overrides", "build_count"),
    [
        ({}, 0),
        ({"version": "10.1.0"}, 1),
        ({"gpu": "Another GPU"}, 1),
        ({"corrupt_outputs": True}, 1),
    ],
)
def test_trtexecs_engines_are_loaded_unless_invalid(
    bundle, device, cli, figures, embedder, plan_overrides, build_count
):
    lines = cli("build", bundle, "--print-trtexec", "--max-batch", 3)["commands"]
    assert len(lines) == 24
    for program, *arguments in map(shlex.split, lines):
        flags = dict(argument.partition("=")[::2] for argument in arguments)
        assert (program, "--stronglyTyped" in flags) == ("trtexec", True)
        shapes = {}
        for bound in ("min", "opt", "max"):
            for name, shape in (item.split(":") for item in flags[f"--{bound}Shapes"].split(",")):
                shapes.setdefault(name, []).append(list(map(int, shape.split("x"))))
        settings = {"version": "10.3.0", "gpu": device.name} | plan_overrides
        Path(flags["--saveEngine"]).write_bytes(
            tensorrt_module.create_plan(flags["--onnx"], shapes, **settings)
        )
    with Embedder(bundle, **FUSED) as tensorrt_embedder:
        assert tensorrt_embedder.embed(figures[:8]) == pytest.approx(
            embedder.embed(figures[:8]), abs=1e-4
        )
    assert (device.counts["builds"], device.faults) == (build_count, [])


def test_build_checks_what_it_built_and_serving_reuses_it(bundle, device, cli):
    assert cli("build", bundle, "--precision", "fp32", "--layout", "fused", "--max-batch", 2)[
        "checked"
    ]
    Embedder(bundle, **FUSED).close()
    assert device.counts["builds"] == 1
    device.failing_calls.add("fused-fp32")
    assert "self-check" in cli(
        "build", bundle, "--precision", "fp32", "--layout", "fused", fails=True
    )


def test_split_call_is_two_graph_launches_and_no_feature_download(bundle, device, figures):
    with Embedder(bundle, **FUSED | {"layout": "split"}) as embedder:
        initial_counts = device.counts.copy()
        embedder.embed(figures[:19])
        call_counts = device.counts - initial_counts
    assert (call_counts["graph launches"], call_counts["allocations"]) == (2, 0)
    assert call_counts["bytes downloaded"] == 32 * 4 * (
        2 * 6 * 6 + 6 * 32
    )  # Scores, offsets, parts.


@pytest.mark.parametrize(
    "call",
    [
        "parse_from_file",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_failed_status_is_an_error_that_frees_all(bundle, device, call):
    device.failing_calls.add(call)
    with pytest.raises(CdpmError, match="could not"):
        Embedder(bundle, **FUSED | {"layout": "split"})
    assert (
        device.count_leaks(),
        device.context_refcount,
        device.get_context_depth(),
        device.faults,
    ) == (0, 0, 0, [])


def test_garbage_collected_embedder_frees_its_gpu(bundle, device):
    Embedder(bundle, **FUSED)
    gc.collect()
    assert (device.count_leaks(), device.context_refcount, device.faults) == (0, 0, [])


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({"backend": "tensorrt"}, "TensorRT"),
        ({"backend": "onnxruntime-gpu"}, "onnxruntime-gpu"),
        ({"backend": "torch", "device": "cuda:7"}, "no GPU 7"),
        ({"device": "cuda:7"}, "GPU 7"),
    ],
)
def test_without_a_gpu_the_error_says_what_is_missing(bundle, monkeypatch, options, missing):
    for module in ("cuda.bindings.driver", "pycuda.driver"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CdpmError, match=missing):
        Embedder(bundle, **{"device": "cuda:7"} | options)


def test_onnxruntime_gpu_refuses_to_fall_back_to_the_cpu(bundle, monkeypatch):
    import onnxruntime

    from cdpm.runtime.backends import onnxruntime as onnxruntime_backend

    monkeypatch.setattr(onnxruntime_backend, "_import_onnxruntime", lambda gpu: onnxruntime)
    with pytest.raises(CdpmError, match="could not start CUDA"), pytest.warns(UserWarning):
        Embedder(bundle, backend="onnxruntime-gpu", device="cuda:7")


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("layout", ["fused", "split"])
def test_torchs_cuda_session_pads_to_its_buckets(bundle, embedder, figures, monkeypatch, layout):
    """On CPU tensors and with every capture refused: all of it that can run without a GPU."""
    from cdpm.training.models import torch_backend

    for name in ("Stream", "current_stream", "stream", "CUDAGraph"):
        monkeypatch.setattr(torch_backend.torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch_backend.torch.cuda, "graph", MagicMock(side_effect=RuntimeError))
    monkeypatch.setattr(torch_backend.torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch_backend, "BatchLimits", lambda _: BatchLimits(4))
    monkeypatch.setattr(torch_backend, "_Session", torch_backend._CudaSession)
    torch_embedder = Embedder(bundle, backend="torch", device="cpu", layout=layout)
    assert torch_embedder.embed(figures[:7]) == pytest.approx(embedder.embed(figures[:7]), abs=1e-4)
