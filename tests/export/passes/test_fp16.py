import onnx_ir as ir
import pytest
from onnx_ir.passes.common import ShapeInferencePass

from cdpm.export.calibration import measure_extremes
from cdpm.runtime.bundle import open_model
from cdpm.runtime.synthetic import draw_extreme_crops
from tests.export.helpers import load_fused_graph


def test_default_model_stays_far_below_fp16_limit():
    manifest = open_model(None).manifest
    images = draw_extreme_crops((manifest.height, manifest.width))
    extremes = measure_extremes([load_fused_graph(None)], images)
    assert 1 < max(abs(values).max() for values in extremes.values()) < 65504 / 16


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_convolutions_are_fp16_and_reductions_fp32(bundle, precision):
    graph = ShapeInferencePass()(load_fused_graph(bundle, precision, "tensorrt")).model.graph
    assert {n.outputs[0].dtype for n in graph if n.op_type == "Conv"} == {ir.DataType.FLOAT16}
    assert {n.outputs[0].dtype for n in graph if "Reduce" in n.op_type} == {ir.DataType.FLOAT}
