"""Frames on a GPU: the crop graph on a CPU, TensorRT on the fake device, and a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cdpm import CdpmError, Embedder
from cdpm.benchmarks.speed.scenes import draw_street_scene
from cdpm.runtime.backends import device_output
from cdpm.runtime.backends.onnxruntime import OnnxRuntimeEngine
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.preprocess import crop_graph
from cdpm.runtime.preprocess.device_frames import DeviceFrame, read_device_array
from tests import fakes
from tests.fakes.device_array import FakeDeviceArray
from tests.runtime.preprocess.scene import BOXES, FRAME

YUV = np.asarray(Image.fromarray(FRAME[..., ::-1]).convert("YCbCr"))
CHROMA = YUV[::2, ::2, 1:]
FRAME_CASES = {
    "bgr": (FRAME, lambda array: array, "bgr"),
    "bgra": (np.dstack([FRAME, FRAME[..., 0]]), lambda array: array, "bgra"),
    "planar": (
        FRAME.transpose(2, 0, 1).copy(),
        lambda array: array.swapaxes(0, 1).swapaxes(1, 2),
        "bgr",
    ),
    "pitched": (np.pad(FRAME, [(1, 0), (5, 9), (0, 0)]), lambda array: array[1:, 5:-9], "bgr"),
    "reversed": (FRAME, lambda array: array[..., ::-1], "rgb"),
    "gray": (FRAME[..., 1].copy(), lambda array: array, "gray"),
    "nv12": (np.vstack([YUV[..., 0], CHROMA.reshape(60, 160)]), lambda array: array, "nv12"),
    "i420": (
        np.vstack([YUV[..., 0], CHROMA.transpose(2, 0, 1).reshape(60, 160)]),
        lambda array: array,
        "i420",
    ),
}
"""A contiguous array, a function that returns the frame as a view of it, and the frame's color."""
TENSORRT = {"backend": "tensorrt", "precision": "fp32", "layout": "fused"}


class HostArrayWithCudaInterface:
    """ONNX Runtime's CPU provider reads the address as host memory."""

    def __init__(self, array):
        self._array, self.__cuda_array_interface__ = array, array.__array_interface__


@pytest.fixture(scope="module")
def crop_session():
    return pytest.importorskip("onnxruntime").InferenceSession(crop_graph.PATH)


@pytest.fixture
def onnxruntime_embedder(monkeypatch):
    """The default model, on the CPU, but cropping with the graph."""
    monkeypatch.setattr(OnnxRuntimeEngine, "prepare_device_frame", lambda *_: True)
    return Embedder(backend="onnxruntime", precision="fp32", threads=1)


def test_shipped_crop_graph_matches_its_source():
    onnx = pytest.importorskip("onnx")
    from cdpm.export.crop_graph import build_crop_graph

    assert onnx.load(crop_graph.PATH) == build_crop_graph()


@settings(max_examples=20)
@given(st.integers(1, 3 * 48), st.integers(1, 4 * 16), st.integers(0, 9))
def test_crop_graph_agrees_with_pillow_on_noise(crop_session, height, width, corner):
    pixels = np.random.default_rng(height).integers(256, size=(160, 80, 3), dtype=np.uint8)
    box = [corner, corner + 1, corner + width, corner + 1 + height]
    array = read_device_array(HostArrayWithCudaInterface(pixels))
    frame = DeviceFrame(pixels, array, "rgb")
    inputs = crop_graph.create_grid_inputs(48, 16) | crop_graph.create_frame_inputs(frame, [box])
    inputs["frame"] = np.pad(pixels.reshape(-1), (array.address - frame.address, 0))
    expected = Image.fromarray(pixels).crop(box).resize((16, 48), Image.Resampling.BILINEAR)
    assert np.abs(crop_session.run(["images"], inputs)[0] - np.asarray(expected, int)).max() <= 2


def test_crop_graph_gives_the_cpus_embeddings_on_a_4k_frame(onnxruntime_embedder):
    frame, boxes = draw_street_scene((2160, 3840), 4)
    frame[:300, :100] = 0
    boxes = [*boxes, [0, 0, 100, 300]]
    expected = onnxruntime_embedder.embed_boxes(frame, boxes, color="bgr")
    actual = onnxruntime_embedder.embed_boxes(HostArrayWithCudaInterface(frame), boxes, color="bgr")
    assert (actual * expected).sum(1)[:4].mean() > 0.995
    assert not actual[4].any()


def test_dlpack_tensor_is_read_without_a_copy():
    array = np.zeros((5, 7, 3), np.float32)[1:, ::2]

    class CudaTensor:
        __dlpack_device__ = staticmethod(lambda: (2, 0))
        __dlpack__ = staticmethod(lambda stream: array.__dlpack__())

    actual = read_device_array(CudaTensor())
    assert (actual.address, actual.dtype) == (array.ctypes.data, np.float32)
    assert (actual.shape, actual.strides) == (array.shape, array.strides)
    assert read_device_array(array) is None


@pytest.mark.parametrize("adapter", ["cuda-bindings", "pycuda"])
def test_tensorrt_crops_every_format_on_the_device(dml_bundle, monkeypatch, adapter):
    """DML selects no windows, so its embedding is a continuous function of the pixels."""
    embedder = Embedder(dml_bundle, precision="fp32", device="cpu")
    device = fakes.install_fake_gpu(monkeypatch, adapter)
    with Embedder(dml_bundle, **TENSORRT) as tensorrt_embedder:
        for array, get_view, color in FRAME_CASES.values():
            frame = FakeDeviceArray(device, array, get_view(array))
            actual = tensorrt_embedder.embed_boxes(frame, BOXES, color=color)
            expected = embedder.embed_boxes(get_view(array), BOXES, color=color)
            assert (actual * expected).sum(1).min() > 0.9995
            assert frame.download_count == 0
    assert (device.faults, device.count_leaks()) == ([], len(FRAME_CASES))


def test_crop_engine_that_fails_its_self_check_is_not_used(bundle, embedder, device, caplog):
    device.failing_calls.add("crop.onnx")
    frame = FakeDeviceArray(device, FRAME)
    actual = Embedder(bundle, **TENSORRT).embed_boxes(frame, BOXES, color="bgr")
    assert actual == pytest.approx(embedder.embed_boxes(FRAME, BOXES, color="bgr"), abs=1e-4)
    assert frame.download_count == 1
    assert "failed its self-check" in caplog.text


def test_embeddings_are_written_to_out(embedder, device):
    device_output._open_upload_stream.cache_clear()
    boxes = [*BOXES, [0, 0, 0, 0]]
    expected = embedder.embed_boxes(FRAME, boxes, color="bgr")
    frame, host_out = FakeDeviceArray(device, FRAME), np.ones_like(expected)
    device_out = FakeDeviceArray(device, np.ones_like(expected))
    for out in (host_out, device_out):
        assert embedder.embed_boxes(frame, boxes, color="bgr", out=out) is out
    assert np.array_equal(host_out, expected)
    assert np.array_equal(device_out.read_memory(), expected.reshape(-1))
    for out in (
        expected[:3],
        expected.astype(float),
        [],
        FakeDeviceArray(device, host_out, host_out[::-1]),
    ):
        with pytest.raises(CdpmError, match=r"^out "):
            embedder.embed_boxes(FRAME, boxes, color="bgr", out=out)
    device_output._open_upload_stream.cache_clear()


@pytest.fixture(scope="module", params=["tensorrt", "onnxruntime-gpu"])
def gpu_embedder(request):
    try:
        return Embedder(backend=request.param, precision="fp16")
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("name", FRAME_CASES)
def test_real_gpu_crops_every_format(gpu_embedder, library, name, monkeypatch):
    module, (array, get_view, color) = pytest.importorskip(library), FRAME_CASES[name]
    if (library, name) == ("torch", "reversed"):
        pytest.skip("PyTorch has no negative strides.")
    device_array = (
        module.tensor(array, device="cuda") if library == "torch" else module.array(array)
    )
    monkeypatch.delattr(DeviceFrame, "host_frame")
    actual = gpu_embedder.embed_boxes(get_view(device_array), BOXES, color=color)
    expected = gpu_embedder.embed_boxes(get_view(array), BOXES, color=color)
    assert np.median((actual * expected).sum(1)) > 0.995  # One box's window may move.


@pytest.mark.gpu
def test_real_gpu_waits_for_the_frames_stream_and_fills_out(gpu_embedder):
    torch = pytest.importorskip("torch")
    frame, boxes = draw_street_scene((1080, 1920), 40)
    expected = gpu_embedder.embed_boxes(frame, boxes, color="bgr")

    def embed_on_new_stream(box_count):
        with torch.cuda.stream(torch.cuda.Stream()):
            source = torch.tensor(frame, device="cuda")
            tensor = torch.zeros_like(source)
            out = torch.empty(box_count, gpu_embedder.dim, device="cuda")
            torch.cuda._sleep(50_000_000)
            tensor.copy_(source)
            gpu_embedder.embed_boxes(tensor, boxes[:box_count], color="bgr", out=out)
            return (out.cpu().numpy() * expected[:box_count]).sum(1)

    with ThreadPoolExecutor(3) as executor:
        cosines = np.concatenate(list(executor.map(embed_on_new_stream, (1, 13, 40, 2, 13))))
    assert cosines.mean() > 0.995 and cosines.min() > 0.9
