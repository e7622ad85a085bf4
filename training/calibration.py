"""The range of each layer's activations, from which INT8 takes its scales."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn

from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import draw_reference_inputs
from cdpm.training.models.checkpoint import Ranges
from cdpm.training.models.network import Network
from cdpm.training.models.reference import compute_reference_outputs

CALIBRATION_IMAGES = 256
QUANTILE = 0.97
"""The quantile of the crops' extremes. Rare crops are clipped, and all others gain resolution."""


def measure_activation_ranges(network: Network, images: Pixels) -> Ranges:
    """Measure on (N, H, W, 3) crops. The ranges also cover the self-check's reference inputs."""
    crop_ranges = _measure_ranges(network, images, QUANTILE)
    reference_ranges = _measure_ranges(network, draw_reference_inputs(network.config.size), 0.5)
    return {
        name: (min(low, reference_ranges[name][0]), max(high, reference_ranges[name][1]))
        for name, (low, high) in crop_ranges.items()
    }


def _measure_ranges(network: Network, images: Pixels, quantile: float) -> Ranges:
    extremes: dict[str, list[Tensor]] = defaultdict(list)

    def record_extremes(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        extremes[f"{name}:out"].append(torch.stack(output.flatten(1).aminmax(dim=1)))
        if isinstance(layer, nn.Conv2d):
            extremes[f"{name}:in"].append(torch.stack(inputs[0].flatten(1).aminmax(dim=1)))

    hooks = [
        layer.register_forward_hook(partial(record_extremes, name))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    try:
        for view in network.views or (None,):
            compute_reference_outputs(network, images, view)
    finally:
        for hook in hooks:
            hook.remove()
    extremes_per_crop = {name: torch.cat(pairs, 1) for name, pairs in extremes.items()}
    return {
        name: (float(lows.quantile(1 - quantile)), float(highs.quantile(quantile)))
        for name, (lows, highs) in extremes_per_crop.items()
    }
