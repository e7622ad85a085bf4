"""Small ONNX models in the forms that other projects export."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

HEIGHT, WIDTH = 32, 16
BACKBONE = """
    c1 = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, k1)
    r1 = Relu (c1)
    c2 = Conv <group = 16, pads = [1, 1, 1, 1]> (r1, k2)
    p1 = GlobalAveragePool (c2)
    g1 = Conv (p1, k3)
    g2 = Sigmoid (g1)
    gated = Mul (c2, g2)
    features = AveragePool <kernel_shape = [4, 8], strides = [4, 8]> (gated)
"""
WEIGHT_SHAPES = {
    "k1": (16, 3, 3, 3),
    "k2": (16, 1, 3, 3),
    "k3": (16, 16, 1, 1),
    "w751": (64, 751),
    "w32": (64, 32),
    "token": (1, 16),
}


def build_model(
    head="y = Flatten (features)",
    outputs="y",
    *,
    stem="x = Identity (input)",
    shape=f"N, 3, {HEIGHT}, {WIDTH}",
    opset=13,
    dtype="float",
    constants=None,
):
    """Return `stem`, a backbone from `x` to (N, 16, 4, 1) `features`, and `head`."""
    output_declarations = ", ".join(f"{dtype}[] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> '
        f"model ({dtype}[{shape}] input) => ({output_declarations}) {{ {stem} {BACKBONE} {head} }}"
    )
    generator, numpy_type = np.random.default_rng(0), np.float32 if dtype == "float" else dtype
    arrays = {k: generator.normal(0, 0.3, s).astype(numpy_type) for k, s in WEIGHT_SHAPES.items()}
    for name, array in (arrays | (constants or {})).items():
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def embed_with_onnxruntime(model, inputs):
    """Return the model's unit embeddings of `inputs`, computed independently of the importer."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (spec,) = session.get_inputs()
    batch_size = spec.shape[0] if isinstance(spec.shape[0], int) else 1
    inputs = inputs.astype(np.float16 if "16" in spec.type else np.float32)
    batches = [np.repeat(image[None], batch_size, 0) for image in inputs]
    embeddings = [session.run(["y"], {"input": x})[0].reshape(batch_size, -1)[0] for x in batches]
    return np.float32(embeddings) / np.linalg.norm(np.float32(embeddings), axis=1, keepdims=True)
