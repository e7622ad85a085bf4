"""The graph that every target starts from."""

import msgspec
import numpy as np
import onnx_ir as ir

from cdpm.export.contents import add_metadata
from cdpm.export.graph import (
    add_constant,
    add_node,
    clean_up,
    clear_inferred_types,
    get_array,
    is_constant,
    load_graph,
    select_outputs,
)
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import Manifest, Preprocessing
from cdpm.runtime.messages import quote_path

PLANAR_FLOAT = Preprocessing(layout="NCHW", dtype="float32")
_TO_NHWC = (0, 2, 3, 1)


def load_embedding_graph(bundle: ModelArtifact, precision: str, view: str | None) -> ir.Model:
    """Return the fused graph of `view`, with `vectors` as its only output."""
    if not (specs := bundle.graphs("any", precision, "fused", view)):
        raise CdpmError(
            f"Bundle {quote_path(bundle.path)} has no {precision} graph for view={view!r}."
        )
    return select_outputs(load_graph(bundle, specs[0]), "vectors")


def use_planar_float_input(model: ir.Model) -> None:
    """Change `images` from (N, H, W, 3) uint8 to (N, 3, H, W) float32, from 0 to 255, in place."""
    graph, (images,) = model.graph, model.graph.inputs
    assert images.shape is not None
    batch, height, width, _ = images.shape
    images.type = ir.TensorType(ir.DataType.FLOAT)
    images.shape = ir.Shape([batch, 3, height, width])
    (pixels,) = (node.outputs[0] for node in images.consumers() if node.op_type == "Cast")
    # The normalization, one constant for each channel, can run before the axes move.
    while len(consumers := [n for n in pixels.consumers() if n.op_type != "Shape"]) == 1:
        node = consumers[0]
        if node.op_type not in ("Add", "Sub", "Mul", "Div") or not is_constant(node.inputs[1]):
            break
        constant = np.broadcast_to(get_array(node.inputs[1]), (1, height, width, 3))  # type: ignore[arg-type]
        if (constant != constant[0, 0, 0]).any():
            break
        planar_constant = constant[:, :1, :1].transpose(0, 3, 1, 2)
        node.replace_input_with(
            1, add_constant(graph, planar_constant, f"{node.outputs[0].name}/planar")
        )
        pixels = node.outputs[0]
    for node, index in pixels.uses():
        if node.op_type == "Transpose":
            permutation = [_TO_NHWC[axis] for axis in node.attributes["perm"].as_ints()]
            node.attributes["perm"] = ir.AttrInt64s("perm", permutation)
        else:
            nhwc_pixels = add_node(graph, "Transpose", [pixels], "interleaved", perm=_TO_NHWC)
            node.replace_input_with(index, nhwc_pixels)
    clear_inferred_types(model)
    clean_up(model)


def serialize_model(
    model: ir.Model, manifest: Manifest, runtime: str, preprocessing: Preprocessing
) -> bytes:
    """Return one ONNX file with its weights and metadata inside."""
    manifest = msgspec.structs.replace(manifest, preprocessing=preprocessing)
    return bytes(ir.to_proto(add_metadata(model, manifest, runtime)).SerializeToString())


def format_comment(manifest: Manifest) -> str:
    """Return one `#` line for a config file. A bundle's text cannot end the comment."""
    return " ".join(f"# Model {manifest.identity}. {manifest.terms}".split())
