"""INT8 for a third party's model: quantize only the layers that tolerate it."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from cdpm.export.calibration import calibrate_ranges
from cdpm.export.contents import BundleContents, derive_precisions
from cdpm.export.graph import compile_graph, run_graph
from cdpm.export.passes.int8 import is_quantizable, quantize_graph
from cdpm.export.passes.layers import Layer, find_layers
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import LOWEST_MIN_COSINE
from cdpm.runtime.preprocess.resize import Pixels

log = logging.getLogger("cdpm")
MAX_LOSS = 0.01
"""The limit on `compute_loss` for an INT8 graph."""
MIN_SPEEDUP = 1.05
MIN_IMAGE_COUNT = 16
SEARCH_IMAGE_COUNT = 24
GROUP_COUNT = 10
MIN_WIDE_CHANNELS = 64
TIMING_ROUND_COUNT, RUNS_PER_ROUND = 12, 4
DEFAULT_MIN_COSINE = 0.98


@dataclass(frozen=True)
class Int8Report:
    layer_count: int
    """The convolutions that are large enough to quantize."""
    int8_layer_count: int
    loss: float
    """`compute_loss` on the crops that did not choose the layers."""
    speedup: float
    """Over FP32, on this machine's CPU."""


def add_int8_graphs(contents: BundleContents, images: Pixels) -> tuple[BundleContents, Int8Report]:
    """Calibrate INT8 on `images`, measure it, and put it first in the order if it is faster."""
    if (distinct_count := len({image.tobytes() for image in images})) < MIN_IMAGE_COUNT:
        raise CdpmError(
            f"--calibrate has {distinct_count} distinct crops, and measuring the INT8 loss "
            f"requires at least {MIN_IMAGE_COUNT}. Give 100 or more, of many identities."
        )
    graphs = [graph for graph in contents.graphs if graph.precision != "int8"]
    fp32_graphs = [graph for graph in graphs if graph.precision == "fp32"]
    fused_models = [graph.model for graph in fp32_graphs if graph.role == "fused"]
    ranges, model = calibrate_ranges(fused_models, images), fused_models[0]
    layers = [layer for layer in find_layers(model) if is_quantizable(layer)]

    def quantize_layers(int8_layers: Sequence[Layer]) -> ir.Model:
        return quantize_graph(model, ranges, False, {layer.input_key for layer in int8_layers})

    # Without VNNI, depthwise and narrow convolutions are slower in INT8.
    wide_layers = [
        layer for layer in layers[1:] if min(layer.kernel.shape[:2]) >= MIN_WIDE_CHANNELS
    ]
    candidate_layer_sets = [layers, layers[:1] + wide_layers, layers[:1]]
    fastest_layers = candidate_layer_sets[
        _measure_seconds(map(quantize_layers, candidate_layer_sets), images).argmin()
    ]
    int8_layers, loss = _select_accurate_layers(model, quantize_layers, fastest_layers, images)
    speedup = 1.0
    if int8_layers:
        speedup = float(np.divide(*_measure_seconds([model, quantize_layers(int8_layers)], images)))
        layer_keys = {layer.input_key for layer in int8_layers}
        for graph in fp32_graphs:
            graphs += derive_precisions(graph, ["int8"], ranges, layer_keys)
    cpu_prefix = ("int8",) if speedup >= MIN_SPEEDUP else ()
    gpu_prefix = cpu_prefix if 2 * len(int8_layers) > len(layers) else ()
    precision_order: Any = {
        "cpu": (*cpu_prefix, "fp32", "fp16"),
        "gpu": (*gpu_prefix, "fp16", "fp32"),
    }
    manifest = msgspec.structs.replace(contents.manifest, precision_order=precision_order)
    contents = fit_self_check(replace(contents, manifest=manifest, graphs=graphs), loss)
    has_int8 = any(graph.precision == "int8" for graph in contents.graphs)
    return contents, Int8Report(len(layers), len(int8_layers) if has_int8 else 0, loss, speedup)


def fit_self_check(contents: BundleContents, loss: float = 0.0) -> BundleContents:
    """Set INT8's self-check limit to three times its error on the reference inputs, or `loss`.

    The default limit suits CDPM and DML. If INT8's error leaves no margin above
    `LOWEST_MIN_COSINE`, a self-check could not tell it from a fault, so its graphs are dropped.
    """
    graphs, cosine_error = list(contents.graphs), loss
    for graph in graphs:
        if (graph.role, graph.precision) == ("fused", "int8"):
            expected = contents.reference_outputs[graph.view]
            actual = run_graph(graph.model, expected["images"])
            cosines = (actual["vectors"] * expected["vectors"]).sum(1)
            if "windows" in expected:
                cosines = cosines[(actual["windows"] == expected["windows"]).all(1)]
            cosine_error = max(cosine_error, 1 - float(cosines.mean()) if len(cosines) else 1.0)
    if 1 - 1.5 * cosine_error < LOWEST_MIN_COSINE and any(x.precision != "int8" for x in graphs):
        log.warning(
            "Omitting INT8: its mean cosine on the reference inputs is only %.3f.", 1 - cosine_error
        )
        return replace(contents, graphs=[graph for graph in graphs if graph.precision != "int8"])
    min_cosine = round(
        float(np.clip(1 - 3 * cosine_error, LOWEST_MIN_COSINE, DEFAULT_MIN_COSINE)), 3
    )
    manifest = msgspec.structs.replace(contents.manifest, min_cosines={"int8": min_cosine})
    return replace(contents, manifest=manifest)


def compute_loss(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the embeddings' squared error, over the mean squared distance between two of them.

    For embeddings that are spread over the sphere this is 1 - cosine. Many models' embeddings lie
    in a narrow cone, where the cosine would understate the effect on their ranking.
    """
    mean_squared_distance = max(2 * float(expected.var(0).sum()), 1e-12)
    return float(np.square(actual - expected).sum(1).mean()) / mean_squared_distance


def _select_accurate_layers(
    model: ir.Model,
    quantize_layers: Callable[[Sequence[Layer]], ir.Model],
    layers: list[Layer],
    images: Pixels,
) -> tuple[list[Layer], float]:
    """Return as many of `layers` as keep the loss within `MAX_LOSS`, and that loss.

    They are chosen in groups of consecutive layers, because an INT8 layer between float ones saves
    less than its conversions cost.
    """
    images = np.random.default_rng(0).permutation(images)
    search_count = min(SEARCH_IMAGE_COUNT, len(images) // 2)
    search_slice, held_out_slice = slice(search_count), slice(search_count, 4 * search_count)
    expected = run_graph(model, images[: held_out_slice.stop])["vectors"]

    def measure_loss(int8_layers: Sequence[Layer], image_slice: slice) -> float:
        quantized_model = quantize_layers(int8_layers)
        # OpenVINO may miscompute a graph that still reads its shape, but only in a dynamic batch.
        is_dynamic = any(node.op_type == "Shape" for node in quantized_model.graph)
        actual = run_graph(quantized_model, images[image_slice], None if is_dynamic else 1)[
            "vectors"
        ]
        return compute_loss(actual, expected[image_slice])

    if not layers or (loss := measure_loss(layers, held_out_slice)) <= MAX_LOSS:
        return layers, loss if layers else 0.0
    groups = list(batched(layers, -(-len(layers) // GROUP_COUNT)))
    progress = tqdm(groups, "measuring INT8", leave=False, disable=None)
    losses = np.array([measure_loss(group, search_slice) for group in progress])
    group_order = np.argsort(losses)
    # The groups' losses add up roughly, which gives the first guess.
    for group_count in range(int((losses[group_order].cumsum() <= MAX_LOSS).sum()), 0, -1):
        selected_layers = [layer for index in group_order[:group_count] for layer in groups[index]]
        if (loss := measure_loss(selected_layers, held_out_slice)) <= MAX_LOSS:
            return selected_layers, loss
    return [], 0.0


def _measure_seconds(models: Iterable[ir.Model], images: Pixels) -> np.ndarray:
    """Return each model's CPU time for one crop on one core, which other programs barely affect."""
    requests = [compile_graph(x, INFERENCE_NUM_THREADS=1).create_infer_request() for x in models]
    seconds = np.empty((TIMING_ROUND_COUNT, len(requests)))
    for round_index, index in np.ndindex(seconds.shape):
        start_seconds = time.process_time()
        for _ in range(RUNS_PER_ROUND):
            requests[index].infer(images[:1], share_outputs=True)
        seconds[round_index, index] = (time.process_time() - start_seconds) / RUNS_PER_ROUND
    return np.asarray(np.median(seconds, 0) + 1e-9)
