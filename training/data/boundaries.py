"""The boundaries of the training crops: annotated, predicted by a trained model, or assumed."""

import numpy as np
import torch
from torch import Tensor

from cdpm.training.data.annotation import Annotations
from cdpm.training.data.crop_store import resize_crops
from cdpm.training.data.random_generator import copy_to_device
from cdpm.training.data.training_set import Indices
from cdpm.training.models.network import Network

MIN_PREDICTED_HEIGHT = 0.6
"""A person who is predicted to fill less of the crop's height counts as a failed prediction."""


class BoundaryStore:
    """Without `annotations` and `predictor`, every crop is assumed to be a tight box."""

    def __init__(
        self,
        sample_count: int,
        annotations: Annotations | None,
        predictor: Network | None,
        device: torch.device,
    ) -> None:
        self.is_assumed = annotations is None and predictor is None
        self._silhouettes = annotations.silhouettes if annotations else None
        self._predictor, self._device = predictor, device
        tight_boxes = np.tile(np.arange(2, dtype=np.float32), (sample_count, 1))
        self._boundaries = torch.tensor(
            annotations.boundaries if annotations else tight_boxes, device=device
        )
        self._is_final = (
            annotations.is_annotated.copy() if annotations else np.zeros(sample_count, bool)
        )

    def get_boundaries(self, indices: Indices, crops: Tensor) -> Tensor:
        """Return (N, 2) boundaries, NaN where unknown. `crops` are the crops at `indices`."""
        device_indices = copy_to_device(indices, self._device)
        if self._predictor is not None and not self._is_final[indices].all():
            # The whole batch is predicted, so that the network always sees one shape.
            self._boundaries[device_indices] = torch.where(
                copy_to_device(self._is_final[indices, None], self._device),
                self._boundaries[device_indices],
                predict_boundaries(self._predictor, crops),
            )
            self._is_final[indices] = True
        return self._boundaries[device_indices]

    def get_silhouettes(self, indices: Indices) -> Tensor | None:
        """Return (N, 1, h, w) floats in [0, 1], or None if there are no masks."""
        if self._silhouettes is None:
            return None
        return copy_to_device(self._silhouettes[indices], self._device)[:, None] / 255


@torch.no_grad()
def predict_boundaries(network: Network, crops: Tensor) -> Tensor:
    """Return (N, 2) boundaries for (N, H, W, 3) `crops`; NaN unless every part is detected."""
    assert network.selection is not None
    outputs = network(resize_crops(crops, network.config.size))
    parts = network.selection.compute_bounds(outputs["windows"], outputs["offsets"], torch)
    top, bottom = parts[:, 0, :1], parts[:, -1, 1:]
    is_detected = outputs["scores"].amax(2).amin(1, keepdim=True) > network.selection.threshold
    is_valid = is_detected & (bottom - top >= MIN_PREDICTED_HEIGHT)
    return torch.where(is_valid, torch.cat([top, bottom], 1), torch.nan)
