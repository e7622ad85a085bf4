import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from cdpm.export.graph import run_graph
from cdpm.export.passes.int8 import quantize_graph
from cdpm.export.tracing import trace_layouts
from cdpm.training.calibration import measure_activation_ranges
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.reference import compute_reference_outputs
from cdpm.training.models.registry import build_network
from tests.training.models.test_models import SMALL, create_images

CONFIG = CdpmConfig(
    **SMALL, parts=3, skip=2.0, visible_parts=True, instance_norm=True, threshold=0.9
)


@pytest.fixture(scope="module")
def checkpoint():
    torch.manual_seed(0)
    return Checkpoint.of(build_network(CONFIG), "")


@pytest.fixture(scope="module")
def models(checkpoint):
    roles, models = zip(*trace_layouts(checkpoint.network(), None), strict=True)
    assert roles == ("fused", "trunk", "part", "part", "part")
    return models


def run_model(model, **inputs):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    outputs = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    return dict(zip((value.name for value in model.graph.outputs), outputs, strict=True))


@pytest.mark.parametrize("crop_count", [1, 5])
def test_both_layouts_equal_the_network(checkpoint, models, crop_count):
    images = create_images(CONFIG, crop_count).numpy()
    expected = compute_reference_outputs(checkpoint.network(), images)
    fused, trunk, *parts = models
    for name, actual in run_model(fused, images=images).items():
        assert actual == pytest.approx(expected[name], abs=1e-4)
    outputs = run_model(trunk, images=images)
    inputs = {"features": outputs["features"], "windows": expected["windows"]}
    vectors = np.hstack([run_model(part, **inputs)["part"] for part in parts])
    vectors = CONFIG.geometry.weight_parts(vectors, outputs["scores"])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert vectors == pytest.approx(expected["vectors"], abs=1e-4)


def test_uint8_input_is_read_only_by_a_cast(models):
    for model in models[:2]:
        assert [node.op_type for node in model.graph.inputs[0].consumers()] == ["Cast"]


def test_kernels_keep_their_stored_names_and_values(checkpoint, models):
    kernels = [node.inputs[1] for node in models[0].graph if node.op_type == "Conv"]
    assert len(kernels) == sum(tensor.ndim == 4 for tensor in checkpoint.tensors.values())
    for kernel in kernels:
        assert np.array_equal(kernel.const_value.numpy(), checkpoint.tensors[kernel.name].numpy())


@pytest.mark.parametrize("for_tensorrt", [False, True])
def test_int8_instance_norm_is_accurate_in_openvino(checkpoint, models, for_tensorrt):
    """Uniform images give nearly constant channels, for which the norm's epsilon matters."""
    images = np.full((2, *CONFIG.size, 3), 120, np.uint8)
    images[1, 40:] = 200
    network = checkpoint.network()
    trunk = quantize_graph(models[1], measure_activation_ranges(network, images), for_tensorrt)
    actual, expected = (run_graph(model, images)["features"] for model in (trunk, models[1]))
    assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)
