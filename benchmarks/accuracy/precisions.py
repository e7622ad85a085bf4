"""Each of a bundle's fused graphs scored on the CPU, TensorRT's included, and FP16's headroom."""

from contextlib import closing

import numpy as np
import onnx

from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.backends.registry import load_engine
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Dataset, read_evenly_spaced_crops
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess.crops import ImageCrops
from cdpm.runtime.synthetic import draw_extreme_crops

HEADROOM_CROP_COUNT = 64


def measure_precisions(model: ModelArtifact, dataset: Dataset) -> dict[str, dict[str, float]]:
    """Return each fused graph's `rank1`, `map` and `largest_fp16`."""
    input_size = model.manifest.height, model.manifest.width
    paths = [sample.path for sample in dataset.query + dataset.gallery]
    headroom_images = np.concatenate(
        [
            draw_extreme_crops(input_size),
            read_evenly_spaced_crops(paths, HEADROOM_CROP_COUNT, input_size),
        ]
    )
    scores_by_graph = {}
    for graph in (graph for graph in model.manifest.graphs if graph.role == "fused"):
        config = EngineConfig("openvino", graph.precision, "fused")
        with closing(load_engine(model, config, [graph])) as runner:
            query, gallery = np.split(
                runner.run(ImageCrops(paths))["vectors"], [len(dataset.query)]
            )
        scores = compute_scores(query, dataset.query, gallery, dataset.gallery)
        scores_by_graph[f"{graph.precision} for {graph.target}".removesuffix(" for any")] = {
            "rank1": scores.cmc[0],
            "map": scores.map,
            "largest_fp16": find_largest_fp16_value(model, graph, headroom_images),
        }
    return scores_by_graph


def find_largest_fp16_value(model: ModelArtifact, graph: GraphSpec, images: np.ndarray) -> float:
    """Return the largest magnitude in any tensor that a GPU holds in FP16. Its limit is 65,504."""
    proto = onnx.shape_inference.infer_shapes(onnx.load(model.path / graph.file))
    fp16 = onnx.TensorProto.FLOAT16
    activations = [
        value for value in proto.graph.value_info if value.type.tensor_type.elem_type == fp16
    ]
    if not activations:
        return 0.0
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    constants = {node.output[0] for node in proto.graph.node if set(node.input) <= weights.keys()}
    proto.graph.output.extend(value for value in activations if value.name not in constants)
    core = ov.Core()
    network = core.read_model(proto.SerializeToString())
    compiled_model = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    magnitudes = [
        np.abs(onnx.numpy_helper.to_array(tensor)).max()
        for tensor in weights.values()
        if tensor.data_type == fp16
    ]
    for image in images:
        outputs = compiled_model(image[None]).values()
        magnitudes += [np.abs(value).max() for value in outputs if value.dtype == np.float16]
    return float(np.max(magnitudes))
