"""What every back end must do. `make test-gpu` runs the same tests on real hardware."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cdpm import CdpmError, Embedder
from cdpm.runtime.backends.self_check import LIMITS
from cdpm.runtime.backends.tensorrt import gpu
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.manifest import PRECISIONS
from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.synthetic import draw_extreme_crops
from tests import fakes

# Back end, CUDA adapter and precisions.
CPU_CASES = [
    ("openvino", None, ["int8", "fp32"]),
    ("onnxruntime", None, ["fp32", "int8"]),
    ("torch", None, ["fp32"]),
    ("tensorrt", "cuda-bindings", ["fp32", "int8"]),
    ("tensorrt", "pycuda", ["fp32"]),
]
GPU_CASES = [
    ("tensorrt", "cuda-bindings", PRECISIONS),
    ("tensorrt", "pycuda", PRECISIONS),
    ("onnxruntime-gpu", None, ["fp32", "fp16"]),
    ("torch", None, ["fp32", "fp16"]),
]
CASES = [
    pytest.param(
        (model, layout, backend, adapter, precision, on_gpu),
        id="-".join(filter(None, [model, layout, backend, adapter, precision, "gpu" * on_gpu])),
        marks=[pytest.mark.gpu] * on_gpu,
    )
    for on_gpu, cases in ((False, CPU_CASES), (True, GPU_CASES))
    for model, layout in (("bundle", "fused"), ("bundle", "split"), ("dml_bundle", "fused"))
    for backend, adapter, precisions in cases
    for precision in precisions
    # Without a GPU, each back end's precisions are covered once, on the fused layout.
    if on_gpu or (model, layout) == ("bundle", "fused") or precision == precisions[0]
]


@pytest.fixture(scope="module")
def pytorch_outputs(bundle, dml_bundle, figures):
    from cdpm.training.models.checkpoint import load_checkpoint
    from cdpm.training.models.reference import compute_reference_outputs

    outputs = {}
    for name, path in (("bundle", bundle), ("dml_bundle", dml_bundle)):
        network = load_checkpoint(path).network()
        crops = np.stack([read_crop(figure, network.config.size) for figure in figures])
        outputs[name] = compute_reference_outputs(network, crops)
    return outputs


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """An `Embedder`, and the name of its bundle's fixture."""
    model, layout, backend, adapter, precision, on_gpu = request.param
    path, device = request.getfixturevalue(model), None
    with pytest.MonkeyPatch.context() as patch:
        if adapter and not on_gpu:
            device = fakes.install_fake_gpu(patch, adapter)
        elif adapter:
            pytest.importorskip("pycuda.driver" if adapter == "pycuda" else "cuda.bindings.driver")
            adapter_class = gpu.PyCuda if adapter == "pycuda" else gpu.CudaBindings
            patch.setattr(gpu, "CudaBindings", adapter_class)
            patch.setattr(gpu, "PyCuda", adapter_class)
        options = {"backend": backend, "precision": precision, "layout": layout}
        try:
            device_name = "cuda" if on_gpu or adapter else "cpu"
            embedder = Embedder(path, **options, device=device_name, threads=2)
        except UnavailableError as error:
            if not on_gpu:
                raise
            pytest.skip(f"{backend}: {error}")
        assert {name: getattr(embedder, name) for name in options} == options
        yield embedder, model
        embedder.close()
        with pytest.raises(CdpmError, match="closed"):
            embedder.embed([])
        if device is not None:
            assert (device.faults, device.count_leaks(), device.context_refcount) == ([], 0, 0)


def test_every_row_of_a_call_larger_than_a_batch_agrees_with_pytorch(
    case, figures, pytorch_outputs
):
    embedder, expected = case[0], pytorch_outputs[case[1]]
    embeddings = embedder.embed(figures)
    assert (embeddings.dtype, embeddings.shape) == (np.float32, expected["vectors"].shape)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    # A window may move on a near-tie. Only the rows where one did are exempt from the limit.
    has_same_windows = np.ones(len(figures), bool)
    if "windows" in expected:
        windows = embedder._run_images(figures, None, None)["windows"]
        has_same_windows = (windows == expected["windows"]).all(1)
    assert has_same_windows.mean() >= (0.5 if embedder.precision == "int8" else 0.9)
    cosines = embeddings[has_same_windows] @ expected["vectors"][has_same_windows].T
    assert cosines.argmax(1).tolist() == list(range(len(cosines)))
    assert cosines.diagonal().min() >= LIMITS[embedder.precision][0]


def test_crop_gives_the_same_embedding_alone_and_in_a_batch(case, figures):
    embedder = case[0]
    batch_embeddings = embedder.embed(figures[:14])
    batched_copy = batch_embeddings.copy()
    single_embeddings = np.concatenate([embedder.embed([figures[index]]) for index in (0, 6, 13)])
    assert (single_embeddings * batch_embeddings[[0, 6, 13]]).sum(1).min() > 0.9999
    assert np.array_equal(batch_embeddings, batched_copy)  # No later call wrote into it.


def test_flat_colors_give_zeros_and_noise_gives_unit_rows(case):
    embeddings = case[0].embed(draw_extreme_crops((128, 64))[:4], color="rgb")
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx([0, 0, 1, 1], abs=1e-5)


def test_no_crops_give_no_rows(case):
    embedder = case[0]
    assert embedder.embed([]).shape == (0, embedder.dim)
    assert embedder.locate_parts([]).shape[::2] == (0, 2)


def test_four_threads_get_their_own_embeddings(case, figures):
    embedder = case[0]
    expected = embedder.embed(figures[:8])
    slices = [slice(start, start + 1 + start % 3) for start in range(6)]
    with ThreadPoolExecutor(4) as executor:
        thread_embeddings = list(executor.map(lambda rows: embedder.embed(figures[rows]), slices))
    for rows, embeddings in zip(slices, thread_embeddings, strict=True):
        assert (embeddings * expected[rows]).sum(1).min() > 0.9999


def test_unreadable_crop_fails_only_its_own_call(case, figures):
    embedder = case[0]
    expected = embedder.embed(figures[:2])
    with pytest.raises(CdpmError, match=r"missing\.jpg"):
        embedder.embed([figures[0], "missing.jpg", *figures[:6]])
    assert np.array_equal(embedder.embed(figures[:2]), expected)
