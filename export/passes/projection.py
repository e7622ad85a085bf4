"""The last steps of an embedding: an affine map, and the L2 norm."""

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import add_node, clean_up, replace_output


def add_l2_normalization(graph: ir.Graph, embeddings: ir.Value, name: str) -> ir.Value:
    """Scale the rows of (N, D) FP32 `embeddings` to unit length."""
    norm = add_node(graph, "ReduceL2", [embeddings, np.array([1])], f"{name}/norm")
    norm = add_node(graph, "Clip", [norm, np.float32(1e-12)], f"{name}/clipped")
    output = add_node(graph, "Div", [embeddings, norm], name)
    output.dtype = ir.DataType.FLOAT
    return output


def append_projection(model: ir.Model, matrix: np.ndarray, bias: np.ndarray) -> ir.Model:
    """Return a copy of `model` that outputs `l2_normalize(vectors @ matrix + bias)`."""
    model = model.clone()
    graph = model.graph
    (vectors,) = (value for value in graph.outputs if value.name == "vectors")
    projection = add_node(graph, "Gemm", [vectors, matrix.T, bias], "projection", transB=1)
    output = add_l2_normalization(graph, projection, "projected")
    output.shape = ir.Shape(["batch", len(bias)])
    replace_output(graph, vectors, output)
    return clean_up(model)
