import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from cdpm.export.graph import OPSET, add_node, clean_up
from cdpm.export.passes.portable import lower_to_plain_operators

SHAPES = st.lists(st.integers(1, 3), min_size=2, max_size=5)


def check_lowering(shape, build_graph, values=None):
    """Compare `build_graph(add_operator, x)`, for an `x` of `shape`, with its lowered form."""
    if values is None:
        values = np.random.default_rng(0).normal(size=np.prod(shape))
    images = ir.val("images", ir.DataType.FLOAT, ir.Shape(["batch", len(values)]))
    graph = ir.Graph([images], [], nodes=[], opset_imports={"": OPSET}, name="test")

    def add_operator(op_type, *inputs, **attributes):
        return add_node(graph, op_type, inputs, f"value{len(graph)}", **attributes)

    graph.outputs.append(
        build_graph(add_operator, add_operator("Reshape", images, np.array(shape)))
    )
    model = clean_up(ir.Model(graph, ir_version=9))
    lowered_model = lower_to_plain_operators(model)
    inputs = {"images": np.float32(values)[None]}
    (actual,), (expected,) = (
        ReferenceEvaluator(ir.to_proto(onnx_model)).run(None, inputs)
        for onnx_model in (lowered_model, model)
    )
    assert actual == pytest.approx(expected, abs=1e-5)
    assert all(node.outputs[0].shape[0] == 1 for node in list(lowered_model.graph)[:-1])


@settings(max_examples=25)
@given(SHAPES, st.data())
def test_axis_operators_keep_their_result(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    permutation = data.draw(st.permutations(range(len(shape))))
    reduction = data.draw(st.sampled_from(["ReduceMin", "ReduceSum", "ReduceL2", "ReduceMax"]))
    factor_shape = [data.draw(st.sampled_from([1, size])) for size in shape]
    factor = np.random.default_rng(1).normal(size=factor_shape).astype(np.float32)

    def build_graph(add_operator, x):
        reversed_input = add_operator("Slice", x, *np.array([[-1], [-99], [axis], [-1]]))
        concatenation = add_operator(
            "Concat", add_operator("Sub", factor, x), add_operator("Abs", reversed_input), axis=axis
        )
        return add_operator(
            reduction, add_operator("Transpose", concatenation, perm=permutation), np.array([axis])
        )

    check_lowering(shape, build_graph)


@pytest.mark.parametrize("op_type", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"])
def test_comparisons_resolve_ties_and_small_differences(op_type):
    def build_graph(add_operator, x):
        return add_operator("Where", add_operator(op_type, x, np.float32(0.5)), x, np.float32(-2))

    check_lowering([1, 5], build_graph, [0.5, 0.500001, 0.499999, 900, -900])


def test_gather_with_computed_indices():
    def build_graph(add_operator, x):
        indices = add_operator(
            "Cast", add_operator("ReduceMax", x, np.array([1]), keepdims=0), to=7
        )
        return add_operator("Gather", x, indices, axis=0)

    check_lowering([3, 2], build_graph, [2, -1, 0, -3, 1, 2])
