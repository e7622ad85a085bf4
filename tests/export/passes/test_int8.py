import os
import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cdpm.export.graph import get_array, is_constant
from cdpm.export.passes.int8 import round_kernel
from tests.export.helpers import load_fused_graph


def test_tensorrt_graph_is_symmetric_and_quantizes_shortcuts(bundle):
    graph = load_fused_graph(bundle, "int8", "tensorrt").graph
    for node in (node for node in graph if node.op_type == "DequantizeLinear"):
        scale, zero_point = map(get_array, node.inputs[1:])
        assert (scale.dtype, zero_point.dtype, zero_point.any()) == (np.float16, np.int8, False)
        if is_constant(node.inputs[0]):
            assert node.attributes.get_int("axis") == 0
            assert len(scale) == len(get_array(node.inputs[0]))
    producers = [
        sorted(producer.op_type for producer in node.predecessors())
        for node in graph
        if node.op_type == "Add"
    ]
    assert [types for types in producers if "Conv" in types] == [["Conv", "DequantizeLinear"]] * 4


def test_cpu_graph_has_no_shape_node(bundle):
    assert "Shape" not in {node.op_type for node in load_fused_graph(bundle, "int8").graph}


def test_int8_passes_self_check_on_cpu_without_vnni():
    code = "from cdpm import Embedder; print(Embedder(device='cpu', precision='int8').precision)"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "CDPM_CACHE": os.devnull}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "int8\n"


@given(st.integers(0, 1000), st.sampled_from([1, 3]))
def test_rounding_errors_of_each_filter_cancel(seed, kernel_size):
    kernel = np.random.default_rng(seed).uniform(-60, 60, (4, 16, kernel_size, kernel_size))
    errors = round_kernel(kernel) - kernel
    assert abs(errors).max() < 1
    assert abs(errors.sum((2, 3) if kernel_size > 1 else 1)).max() <= 0.5 + 1e-9
