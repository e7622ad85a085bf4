"""Helpers for reading and editing an `onnx_ir` model, shared by every pass."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common

from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import GraphSpec, TensorSpec
from cdpm.runtime.messages import quote_path

OPSET = 18
"""TensorRT 10.3 reads up to 20, but ONNX Runtime's CUDA kernels for 19 came late."""
IR_VERSION = 9
MAX_FOLDED_COUNT = 1 << 28
VIEW_OPERATORS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast"}
Operand = ir.Value | np.ndarray | np.generic | None


def add_constant(graph: ir.Graph, array: np.ndarray | np.generic, name: str) -> ir.Value:
    """Register `array` as an initializer, under `name` or, if that is taken, a variant of it."""
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
    graph.register_initializer(value)
    return value


def add_node(
    graph: ir.Graph, op_type: str, inputs: Iterable[Operand], name: str, **attributes: Any
) -> ir.Value:
    """Append a node and return its output, `name`. Arrays in `inputs` become initializers.

    Call `clean_up` after the last edit, to restore the topological order.
    """
    values = [
        add_constant(graph, x, f"{name}/{index}") if isinstance(x, np.ndarray | np.generic) else x
        for index, x in enumerate(inputs)
    ]
    node = ir.node(op_type, values, attributes, outputs=[ir.val(name)], name=name)
    graph.append(node)
    return node.outputs[0]


def add_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    output = add_node(graph, "Cast", [value], name, to=int(dtype))
    output.dtype = dtype
    return output


def replace_output(graph: ir.Graph, old_value: ir.Value, new_value: ir.Value) -> None:
    """Replace the graph output `old_value` by `new_value`, which takes its name and shape."""
    name, old_value.name = old_value.name, f"{old_value.name}/inner"
    new_value.name, new_value.shape = name, new_value.shape or old_value.shape
    graph.outputs[graph.outputs.index(old_value)] = new_value


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that are not omitted."""
    return [value for value in node.inputs if value is not None]


def get_array(value: ir.Value | None) -> np.ndarray:
    """Return the data of an initializer."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def get_static_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Raises ValueError unless shape inference has found every dimension of `value`."""
    if value is None or value.shape is None or not value.shape.is_static():
        raise ValueError(f"the shape of tensor {value and value.name} depends on the data")
    return value.shape.numpy()


def get_tensor_specs(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
    return {
        value.name: TensorSpec(value.dtype.numpy().name, tuple(value.shape[1:]))  # type: ignore[arg-type,misc,union-attr,index]
        for value in values
    }


def clean_up(model: ir.Model) -> ir.Model:
    """Sort the nodes, drop those that no output needs, and make names unique, in place."""
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return model


def select_outputs(model: ir.Model, *names: str) -> ir.Model:
    """Return a copy of `model` with only the outputs `names`."""
    model = model.clone()
    model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in names]
    return clean_up(model)


def clear_inferred_types(model: ir.Model) -> None:
    """Drop the types and shapes of intermediate tensors, which an edit may have made stale."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None


def fix_batch_size(model: ir.Model, batch_size: int) -> ir.Model:
    """Return a copy for one `batch_size`, with static shapes and with its constants folded."""
    model = model.clone()
    clear_inferred_types(model)
    for value in model.graph.outputs:
        value.shape = None
    for value in model.graph.inputs:
        assert value.shape is not None
        value.shape = ir.Shape([batch_size, *value.shape[1:]])
    return fold_constants(model)


def fold_constants(model: ir.Model) -> ir.Model:
    """Infer shapes and evaluate each node that has only constant inputs, in place."""
    remaining_count = MAX_FOLDED_COUNT

    def should_fold(node: ir.Node) -> bool:
        """An imported graph may ask for a constant of any size."""
        nonlocal remaining_count
        shapes = [value.shape for value in node.outputs]
        if not all(shape is not None and shape.is_static() for shape in shapes):
            return False
        remaining_count -= sum(abs(math.prod(get_static_shape(value))) for value in node.outputs)
        return remaining_count >= 0

    onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=MAX_FOLDED_COUNT,
        should_fold=should_fold,
    )
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return clean_up(model)


def load_graph(bundle: ModelArtifact, spec: GraphSpec) -> ir.Model:
    """Read one of a bundle's graphs into memory, with kernels widened from their stored FP16."""
    model = ir.load(bundle.path / spec.file)
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _read_weights(bundle, value.const_value)
    for node in list(model.graph):
        source, output = node.inputs[0], node.outputs[0]
        if node.op_type == "Cast" and source and source.name == f"{output.name}/stored":
            kernel = get_array(source).astype(np.float32)
            output.replace_all_uses_with(add_constant(model.graph, kernel, str(output.name)))
            model.graph.remove(node, safe=True)
    return clean_up(model)


def _read_weights(bundle: ModelArtifact, tensor: ir.ExternalTensor) -> ir.Tensor[Any]:
    """Read `tensor` from a file that the manifest lists, and whose checksum was thus verified.

    onnx_ir's own loader refuses linked files, which uv installs and the Hugging Face cache holds.
    """
    if str(tensor.location) not in bundle.manifest.files:
        raise CdpmError(
            f"A graph of {quote_path(bundle.path)} reads {quote_path(tensor.location)}, which its "
            "manifest does not list. Export the model again."
        )
    path, dtype = bundle.path / tensor.location, tensor.dtype.numpy()
    array = np.fromfile(path, dtype, tensor.size, offset=tensor.offset or 0)
    return ir.Tensor(array.reshape(tensor.shape.numpy()), name=tensor.name)


def compile_graph(model: ir.Model, batch_size: int | None = 1, **settings: object) -> Any:
    """Compile `model` with OpenVINO, in FP32. With `batch_size` None the batch stays dynamic."""
    core = ov.Core()
    network = core.read_model(ir.to_proto(model).SerializeToString())
    if batch_size is not None:
        specs = get_tensor_specs(model.graph.inputs)
        network.reshape({name: [batch_size, *spec.shape] for name, spec in specs.items()})
    settings |= {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return core.compile_model(network, "CPU", settings)


def run_graph(model: ir.Model, images: np.ndarray, batch_size: Literal[1] | None = 1) -> Arrays:
    """Run a graph with one input on each of `images`, and return its outputs by name."""
    compiled_model = compile_graph(model, batch_size)
    image_outputs = [compiled_model(image[None]) for image in images]
    return {
        str(value.name): np.concatenate([outputs[index] for outputs in image_outputs])
        for index, value in enumerate(model.graph.outputs)
    }
