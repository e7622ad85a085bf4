from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from cdpm import CdpmError
from cdpm.export import mixed_precision
from cdpm.export.contents import BundleContents, Graph, compute_graph_outputs
from cdpm.export.importing.normalization import add_bundle_interface, upgrade_model
from cdpm.export.importing.presets import InputFormat
from cdpm.runtime.manifest import Manifest, Segment
from cdpm.runtime.references import draw_reference_inputs
from tests.export.importing.models import build_model

IMAGES = draw_reference_inputs((32, 16), 32)


@pytest.fixture
def contents():
    """The depthwise layer has one huge channel, which leaves no resolution for the others."""
    kernel = np.random.default_rng(0).normal(0, 0.3, (16, 1, 3, 3)).astype(np.float32)
    gain = np.float32([1e3] + [1] * 15).reshape(16, 1, 1)
    constants = {"k2": kernel * gain[:, None], "k3": np.zeros((16, 16, 1, 1), np.float32)}
    head = "f = Div (features, gain) y = Flatten (f)"
    model = upgrade_model(build_model(head, constants=constants | {"gain": gain}))
    input_format = InputFormat((32, 16), "rgb", (128,) * 3, (64,) * 3)
    graphs = [Graph(add_bundle_interface(model, input_format, True, 64))]
    fields = {"segments": (Segment(64, ()),), "stripes": (), "selection": None, "views": ()}
    manifest = Manifest(identity="0", terms="", height=32, width=16, **fields)
    compute_outputs = partial(compute_graph_outputs, graphs)
    references = {None: compute_outputs(IMAGES[:4], None)}
    return BundleContents(manifest, graphs, references, compute_outputs)


@pytest.mark.parametrize(("int8_seconds", "expected"), [(0.5, "int8"), (1.0, "fp32")])
def test_sensitive_layer_stays_float_and_faster_precision_comes_first(
    contents, monkeypatch, int8_seconds, expected
):
    timings = iter([np.array([1, 2, 3]), np.array([1, int8_seconds])])
    monkeypatch.setattr(mixed_precision, "_measure_seconds", lambda *_: next(timings))
    contents, report = mixed_precision.add_int8_graphs(contents, IMAGES)
    assert report.loss <= mixed_precision.MAX_LOSS
    assert contents.manifest.precision_order["cpu"][0] == expected
    (graph,) = (graph for graph in contents.graphs if graph.target == "cpu")
    first_conv, depthwise_conv, _ = (node for node in graph.model.graph if node.op_type == "Conv")
    assert first_conv.inputs[1].producer().op_type == "DequantizeLinear"
    assert depthwise_conv.inputs[1].const_value.dtype == ir.DataType.FLOAT


def test_too_few_distinct_crops_are_refused(contents):
    with pytest.raises(CdpmError, match="has 3 distinct crops"):
        mixed_precision.add_int8_graphs(contents, np.repeat(IMAGES[:3], 10, 0))
