"""The passes without gradients before and after training, and their share of a time budget."""

import sys
import time

import torch
from torch import Tensor

from cdpm.training.data.crop_store import INFERENCE_BATCH_SIZE, CropStore, resize_crops
from cdpm.training.data.training_set import Indices
from cdpm.training.devices import broadcast_seconds
from cdpm.training.models.network import Network
from cdpm.training.schedule import Budget

PASS_BUDGET_FRACTION = 0.04
"""The fraction of `--minutes` that one pass may take."""
MIN_PASS_CROP_COUNT = 128


@torch.no_grad()
def embed_crops(
    network: Network, crop_store: CropStore, indices: Indices, description: str
) -> Tensor:
    """Return the (N, D) unit embeddings of the crops at `indices`, showing a progress bar."""
    batches = crop_store.iterate_batches(indices, description)
    size = network.config.size
    return torch.cat([network(resize_crops(batch.images, size))["vectors"] for batch in batches])


def measure_pass_limit(
    network: Network, crop_store: CropStore, budget: Budget
) -> tuple[int, float]:
    """Return the most crops that a pass of `network` may use, and the seconds for one crop."""
    if budget.minutes is None:
        return sys.maxsize, 0.0
    indices, durations = crop_store.training_set.select_evenly(INFERENCE_BATCH_SIZE), []
    for _ in range(2):  # The first call includes kernel selection.
        start_time = time.monotonic()
        embed_crops(network.eval(), crop_store, indices, "timing").cpu()
        durations.append(max(time.monotonic() - start_time, 1e-4))
    seconds_per_crop = broadcast_seconds(min(durations), crop_store.device) / len(indices)
    crop_count = int(PASS_BUDGET_FRACTION * 60 * budget.minutes / seconds_per_crop)
    return max(MIN_PASS_CROP_COUNT, crop_count), seconds_per_crop
