"""`Embedder` inside other programs: its options, forks, pickles and signals."""

import copy
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cdpm import CdpmError, Embedder
from cdpm.runtime.backends import openvino, registry
from cdpm.runtime.backends.registry import EngineOptions
from cdpm.runtime.bundle import open_model
from tests import fakes
from tests.tampering import edit_manifest

PROLOGUE = """
import os, signal, sys
import numpy as np
from cdpm import CdpmError, Embedder
from cdpm.runtime.synthetic import draw_person
images = [draw_person(person, 0).image for person in range(5)]
def create_embedder():
    return Embedder(sys.argv[1], backend=sys.argv[2], precision="fp32", device="cpu", threads=2)
"""
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")


def run_program(code, bundle, backend):
    pytest.importorskip(backend)
    command = [sys.executable, "-c", PROLOGUE + code, bundle, backend]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@requires_fork
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_forked_child_embeds_and_exits(bundle, backend):
    code = """
embedder, unused_embedder = create_embedder(), create_embedder()
create_embedder().close()
expected = embedder.embed(images)
if os.fork() == 0:
    signal.alarm(60)
    for child_embedder in (embedder, create_embedder()):
        print(np.allclose(child_embedder.embed(images), expected, atol=1e-4))
        child_embedder.close()
    sys.exit()
print(os.wait()[1], np.array_equal(embedder.embed(images), expected))
"""
    assert run_program(code, bundle, backend) == ["True", "True", "0", "True"]


@requires_fork
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_signal_handler_may_close_or_interrupt_a_call(bundle, backend):
    code = """
embedder = create_embedder()
expected = embedder.embed(images)
def embed_until_error(handler, delay_seconds, crop_count, error_type):
    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_seconds)
        while True:
            embedder.embed(images[:crop_count])
    except error_type as error:
        return error
for index in range(30):
    delay_seconds = 0.0002 * (1 + index)
    embed_until_error(signal.default_int_handler, delay_seconds, 1 + index % 5, KeyboardInterrupt)
    assert np.allclose(embedder.embed(images), expected, atol=1e-5)
print(embed_until_error(lambda *_: embedder.close(), 0.01, 1, CdpmError))
"""
    assert "closed." in run_program(code, bundle, backend)


def test_call_after_an_interrupted_wait_is_correct(bundle, figures, monkeypatch):
    wait = openvino._Session._wait_for_started_requests

    def interrupt_wait(session):
        if session._started_requests:
            raise KeyboardInterrupt
        wait(session)

    with Embedder(bundle, backend="openvino", precision="fp32", threads=2) as embedder:
        expected = embedder.embed(figures[:8])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(openvino._Session, "_wait_for_started_requests", interrupt_wait)
            embedder.embed(figures[8:16])
        assert np.allclose(embedder.embed(figures[:8]), expected, atol=1e-5)


def test_self_check_covers_the_model_for_pairs(bundle, monkeypatch):
    get_requests = openvino._Session._get_requests

    def unbind_pair_inputs(session, rows):
        requests = get_requests(session, rows)
        if len(rows) == 2:
            requests[0].set_tensor("images", openvino.ov.Tensor(np.zeros_like(session.images[:2])))
        return requests

    monkeypatch.setattr(openvino._Session, "_get_requests", unbind_pair_inputs)
    with pytest.raises(CdpmError, match="self-check"):
        Embedder(bundle, backend="openvino", precision="fp32", layout="fused", threads=2)


def test_gpu_embedder_refuses_a_forked_child(bundle, monkeypatch, figures):
    fakes.install_fake_gpu(monkeypatch)
    with Embedder(bundle, backend="tensorrt") as embedder, monkeypatch.context() as patch:
        patch.setattr(embedder._runners[None], "is_inherited", True)
        with pytest.raises(CdpmError, match="spawn"):
            embedder.embed(figures[:1])


def test_pickled_copy_loads_its_own_engine(bundle_copy, figures, monkeypatch):
    monkeypatch.chdir(bundle_copy.parent)
    embedder = Embedder(bundle_copy.name, precision="fp32", threads=1)
    pickled_bytes, expected = pickle.dumps(embedder), embedder.embed(figures[:2])
    copy.copy(embedder).close()
    monkeypatch.chdir(bundle_copy)
    assert np.array_equal(embedder.embed(figures[:2]), expected)
    assert np.array_equal(pickle.loads(pickled_bytes).embed(figures[:2]), expected)
    edit_manifest(bundle_copy, lambda manifest: manifest.update(identity="0" * 32))
    with pytest.raises(CdpmError, match="replaced"):
        pickle.loads(pickled_bytes)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' affinity")
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_no_thread_is_pinned_to_a_core(bundle, figures, backend):
    pytest.importorskip(backend)
    earlier_threads = set(os.listdir("/proc/self/task"))  # Other tests' sessions may pin theirs.
    with Embedder(bundle, backend=backend, precision="fp32") as embedder:
        embedder.embed(figures[:5])
        new_threads = set(os.listdir("/proc/self/task")) - earlier_threads
        affinities = [os.sched_getaffinity(int(name)) for name in new_threads]
    assert affinities == [os.sched_getaffinity(0)] * len(affinities)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "onnx"}, "onnxruntime"),
        ({"precision": "int4"}, "fp32, fp16, int8"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "cuda"),
        ({"backend": "openvino", "device": "cuda"}, "openvino on cpu"),
        ({"backend": "torch", "precision": "int8"}, "cannot run"),
        ({"layout": "split"}, "the fused layout"),
    ],
)
def test_named_option_is_refused_not_replaced(dml_bundle, options, message):
    with pytest.raises(CdpmError, match=message):
        Embedder(dml_bundle, **options)


def test_checkpoint_is_served_by_torch_alone(bundle, embedder, figures):
    torch_embedder = Embedder(bundle.parent / "model.safetensors", device="cpu")
    assert (torch_embedder.backend, torch_embedder.identity) == ("torch", embedder.identity)
    expected = embedder.locate_parts(figures[:4])
    assert torch_embedder.locate_parts(figures[:4]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(CdpmError, match="cdpm export"):
        Embedder(bundle.parent / "model.safetensors", backend="openvino")


def test_visibility_comes_from_the_scores_only_if_the_model_was_trained_for_it(
    embedder, figures, monkeypatch
):
    images = [figures[0], figures[0].crop((0, 0, 64, 60)), figures[0].point(lambda _: 0)]
    for visible_parts in (False, True):
        selection = msgspec.structs.replace(
            embedder._manifest.selection, visible_parts=visible_parts, threshold=1.0
        )
        manifest = msgspec.structs.replace(embedder._manifest, selection=selection)
        monkeypatch.setattr(embedder, "_manifest", manifest)
        peak_scores = embedder._run_images(images, None, None)["scores"].max(2)
        expected = np.where(visible_parts, peak_scores, 1) * [[1], [1], [0]]
        assert embedder.estimate_visibility(images) == pytest.approx(expected)


def list_fused_configs(model, **options):
    configs = EngineOptions(layout="fused", **options).list_configs(model)
    return [f"{config.backend} {config.precision}" for config in configs]


@pytest.mark.parametrize(
    ("machine", "has_dot_product", "expected"),
    [
        ("x86_64", False, ["openvino int8", "openvino fp32"]),
        ("aarch64", True, ["onnxruntime int8", "openvino fp16"]),
        ("aarch64", False, ["openvino fp16", "openvino fp32"]),
    ],
)
def test_default_order_depends_on_the_processor(monkeypatch, machine, has_dot_product, expected):
    monkeypatch.setattr(registry.platform, "machine", lambda: machine)
    monkeypatch.setattr(registry, "has_arm_dot_product", lambda: has_dot_product)
    model = open_model(None)
    assert list_fused_configs(model, device="cpu")[:2] == expected
    assert list_fused_configs(model)[0] == "tensorrt int8"


def test_imported_model_follows_its_manifests_order_and_has_no_torch_back_end(monkeypatch):
    monkeypatch.setattr(registry.platform, "machine", lambda: "x86_64")
    model, order = open_model(None), {"cpu": ("fp32", "int8"), "gpu": ("fp16",)}
    manifest = msgspec.structs.replace(model.manifest, precision_order=order)
    model = replace(model, manifest=manifest, checkpoint=None)
    assert list_fused_configs(model) == [
        *("tensorrt fp16", "onnxruntime-gpu fp16"),
        *("openvino fp32", "openvino int8", "onnxruntime fp32", "onnxruntime int8"),
    ]
    assert list_fused_configs(model, backend="tensorrt", precision="int8") == ["tensorrt int8"]
    with pytest.raises(CdpmError, match="no PyTorch checkpoint"):
        registry.open_fastest_engine(model, EngineOptions("torch"), None)
