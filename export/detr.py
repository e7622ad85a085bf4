"""The default detector: DETR with ResNet-50 (Carion et al., 2020), converted to ONNX once.

The graph is written directly from the published tensors, so the conversion needs no torch.
"""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cdpm.runtime.cache import Cache
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import compute_sha256, write_atomically
from cdpm.runtime.messages import quote_path

REPOSITORY = "facebook/detr-resnet-50"
HEAD_COUNT = 8
BACKBONE = "model.backbone.conv_encoder.model"

logger = logging.getLogger("cdpm")


def prepare_detr(weights_path: Path | None = None) -> Path:
    """Return the cached ONNX file of DETR's safetensors. `None` downloads the published ones."""
    key = "default" if weights_path is None else compute_sha256(weights_path)[:12]
    onnx_path = Cache("detectors", ".onnx").directory / f"detr-{key}.onnx"
    if not onnx_path.exists():
        convert_detr(weights_path or download_weights(), onnx_path)
    return onnx_path


def download_weights() -> Path:
    from huggingface_hub import hf_hub_download

    logger.warning(
        "Downloading the detector %s from the Hugging Face hub (Apache-2.0, 167 MB), once. Pass "
        "--detector FILE to use a local model instead.",
        REPOSITORY,
    )
    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:  # The hub client raises its HTTP library's own exceptions too.
        raise CdpmError(
            f"Cannot download {REPOSITORY} ({type(error).__name__}). Check the network, or pass "
            "--detector with its model.safetensors or an ONNX detector, or pass --detections."
        ) from error


def convert_detr(weights_path: Path, onnx_path: Path) -> None:
    """Write a graph from `pixel_values` (1, 3, H, W) to `logits` and `pred_boxes`."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        model = _GraphBuilder(load_file(weights_path)).build_model()
    except (KeyError, SafetensorError) as error:
        raise CdpmError(
            f"--detector {quote_path(weights_path)} does not contain the weights of {REPOSITORY} "
            f"({error}). Pass that model's model.safetensors, or an ONNX detector."
        ) from error
    with write_atomically(onnx_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


class _GraphBuilder:
    """Methods take and return the names of ONNX values. `prefix` selects a module's tensors."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._tensors = tensors
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._dim = len(tensors["model.input_projection.bias"])

    def build_model(self) -> onnx.ModelProto:
        features = self._add_backbone("pixel_values")
        positions = self._add_position_encoding(features)
        features = self._add_convolution(features, "model.input_projection")
        memory = self._add_node("Reshape", features, np.array([1, self._dim, -1]))
        memory = self._add_node("Transpose", memory, perm=[0, 2, 1])
        for prefix in self._list_modules("model.encoder.layers"):
            keys = self._add_node("Add", memory, positions)
            memory = self._add_attention(memory, keys, keys, memory, f"{prefix}.self_attn")
            memory = self._add_feed_forward(memory, prefix)
        memory_keys = self._add_node("Add", memory, positions)
        query_positions = self._tensors["model.query_position_embeddings.weight"][None]
        hidden_state = self._add_node("Identity", np.zeros_like(query_positions))
        for prefix in self._list_modules("model.decoder.layers"):
            queries = self._add_node("Add", hidden_state, query_positions)
            hidden_state = self._add_attention(
                hidden_state, queries, queries, hidden_state, f"{prefix}.self_attn"
            )
            queries = self._add_node("Add", hidden_state, query_positions)
            hidden_state = self._add_attention(
                hidden_state, queries, memory_keys, memory, f"{prefix}.encoder_attn"
            )
            hidden_state = self._add_feed_forward(hidden_state, prefix)
        boxes = hidden_state = self._add_layer_norm(hidden_state, "model.decoder.layernorm")
        for index, activation in enumerate(("Relu", "Relu", "Sigmoid")):
            boxes = self._add_node(
                activation, self._add_linear(boxes, f"bbox_predictor.layers.{index}")
            )
        logits = self._add_linear(hidden_state, "class_labels_classifier")
        outputs = {"logits": logits, "pred_boxes": boxes}
        self._nodes += [helper.make_node("Identity", [outputs[name]], [name]) for name in outputs]
        graph = helper.make_graph(
            self._nodes,
            "detr",
            [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, [1, 3, "h", "w"])],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, "queries", None])
                for name in outputs
            ],
            self._initializers,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constant = numpy_helper.from_array(value, f"constant{len(self._initializers)}")
                self._initializers.append(constant)
                value = constant.name
            names.append(value)
        output = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _list_modules(self, parent: str) -> list[str]:
        prefixes = (f"{parent}.{index}" for index in itertools.count())
        return list(
            itertools.takewhile(
                lambda prefix: any(name.startswith(f"{prefix}.") for name in self._tensors),
                prefixes,
            )
        )

    def _add_convolution(self, x: str, prefix: str, norm: str = "", stride: int = 1) -> str:
        """A convolution, with the batch normalization at the prefix `norm` folded in."""
        weight = self._tensors[f"{prefix}.weight"]
        bias = self._tensors[f"{norm or prefix}.bias"]
        if norm:
            deviation = np.sqrt(self._tensors[f"{norm}.running_var"] + 1e-5)
            scale = self._tensors[f"{norm}.weight"] / deviation
            weight = weight * scale[:, None, None, None]
            bias = bias - scale * self._tensors[f"{norm}.running_mean"]
        pads = [weight.shape[-1] // 2] * 4
        return self._add_node("Conv", x, weight, bias, strides=[stride] * 2, pads=pads)

    def _add_backbone(self, x: str) -> str:
        x = self._add_node(
            "Relu", self._add_convolution(x, f"{BACKBONE}.conv1", f"{BACKBONE}.bn1", 2)
        )
        x = self._add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index, block in enumerate(self._list_modules(f"{BACKBONE}.layer{stage}")):
                stride, shortcut = 2 if stage > 1 and index == 0 else 1, x
                if index == 0:
                    modules = f"{block}.downsample.0", f"{block}.downsample.1"
                    shortcut = self._add_convolution(x, *modules, stride)
                for layer_number, layer_stride in ((1, 1), (2, stride), (3, 1)):
                    x = self._add_convolution(
                        x, f"{block}.conv{layer_number}", f"{block}.bn{layer_number}", layer_stride
                    )
                    x = self._add_node(
                        "Relu", self._add_node("Add", x, shortcut) if layer_number == 3 else x
                    )
        return x

    def _add_position_encoding(self, features: str) -> str:
        """Return (1, h * w, dim): sines and cosines of each cell's row, then of its column."""
        shape = self._add_node("Shape", features, start=2)
        one = numpy_helper.from_array(np.ones(1, np.float32))
        ones = self._add_node("ConstantOfShape", shape, value=one)
        channels = np.arange(self._dim // 2)
        frequencies = 2 * np.pi / 10000 ** (2 * (channels // 2) / len(channels))
        phases = channels % 2 * np.pi / 2  # Odd channels are cosines.
        encodings = []
        for axis in range(2):
            counts = self._add_node("CumSum", ones, np.array(axis))
            fractions = self._add_node("Div", counts, self._add_node("ReduceMax", counts))
            fractions = self._add_node("Reshape", fractions, np.array([1, -1, 1]))
            angles = self._add_node("Mul", fractions, frequencies.astype(np.float32))
            encodings.append(
                self._add_node("Sin", self._add_node("Add", angles, phases.astype("f4")))
            )
        return self._add_node("Concat", *encodings, axis=2)

    def _add_linear(self, x: str, prefix: str) -> str:
        product = self._add_node("MatMul", x, self._tensors[f"{prefix}.weight"].T)
        return self._add_node("Add", product, self._tensors[f"{prefix}.bias"])

    def _add_layer_norm(self, x: str, prefix: str) -> str:
        parameters = self._tensors[f"{prefix}.weight"], self._tensors[f"{prefix}.bias"]
        return self._add_node("LayerNormalization", x, *parameters)

    def _add_attention(self, x: str, queries: str, keys: str, values: str, prefix: str) -> str:
        """Multi-head attention, added to the residual `x` and normalized."""
        head_dim = self._dim // HEAD_COUNT

        def project_heads(value: str, name: str, permutation: list[int]) -> str:
            projection = self._add_linear(value, f"{prefix}.{name}_proj")
            heads = self._add_node("Reshape", projection, np.array([1, -1, HEAD_COUNT, head_dim]))
            return self._add_node("Transpose", heads, perm=permutation)

        scale = np.array(head_dim**-0.5, np.float32)
        queries = self._add_node("Mul", project_heads(queries, "q", [0, 2, 1, 3]), scale)
        scores = self._add_node("MatMul", queries, project_heads(keys, "k", [0, 2, 3, 1]))
        weights = self._add_node("Softmax", scores, axis=-1)
        heads = self._add_node("MatMul", weights, project_heads(values, "v", [0, 2, 1, 3]))
        heads = self._add_node("Transpose", heads, perm=[0, 2, 1, 3])
        merged_heads = self._add_node("Reshape", heads, np.array([1, -1, self._dim]))
        output = self._add_linear(merged_heads, f"{prefix}.out_proj")
        return self._add_layer_norm(self._add_node("Add", x, output), f"{prefix}_layer_norm")

    def _add_feed_forward(self, x: str, prefix: str) -> str:
        hidden_state = self._add_node("Relu", self._add_linear(x, f"{prefix}.fc1"))
        output = self._add_node("Add", x, self._add_linear(hidden_state, f"{prefix}.fc2"))
        return self._add_layer_norm(output, f"{prefix}.final_layer_norm")
