"""Measuring the activation ranges from which INT8 takes its scales, on an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import compile_graph
from cdpm.export.passes.int8 import Ranges
from cdpm.export.passes.layers import find_layers
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import draw_reference_inputs

QUANTILE = 0.97
"""Of each crop's extreme. The rare crop beyond it is clipped, and all others gain resolution."""


def calibrate_ranges(models: Iterable[ir.Model], images: Pixels) -> Ranges:
    """Measure the FP32 fused graph of each view on (N, H, W, 3) crops.

    The ranges also cover the median reference input, so that the self-check is not clipped.
    """
    reference_inputs = draw_reference_inputs((images.shape[1], images.shape[2]))
    extremes = measure_extremes(models, np.concatenate([images, reference_inputs]))
    ranges = {}
    for key, key_extremes in extremes.items():
        crop_extremes, reference_extremes = np.split(key_extremes * [-1, 1], [len(images)], axis=1)
        bounds = np.maximum(
            np.quantile(crop_extremes, QUANTILE, (0, 1)), np.median(reference_extremes, (0, 1))
        )
        ranges[key] = (-float(bounds[0]), float(bounds[1]))
    return ranges


def measure_extremes(models: Iterable[ir.Model], images: Pixels) -> dict[str, np.ndarray]:
    """Return, by range key, (tensors, N, 2) minima and maxima. Layers may share a key."""
    extremes = defaultdict(list)
    for model in models:
        model = model.clone()
        layers = find_layers(model)
        tensors = [(x.input_key, x.input) for x in layers]
        tensors += [(x.output_key, x.output) for x in layers]
        indices = {value: i for i, value in enumerate(dict.fromkeys(v for _, v in tensors))}
        model.graph.outputs[:] = list(indices)
        request = compile_graph(model).create_infer_request()
        values = np.empty((len(indices), len(images), 2), np.float32)
        for image_index, image in enumerate(images):
            request.infer(image[None], share_outputs=True)
            values[:, image_index] = [(t.data.min(), t.data.max()) for t in request.output_tensors]
        for key, value in tensors:
            extremes[key].append(values[indices[value]])
    return {key: np.stack(values) for key, values in extremes.items()}
