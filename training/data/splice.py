"""Vertical CutMix: a crop is assembled from the top, middle and bottom of three people.

The receptive field of each part covers the whole crop, so the parts tend to learn the same
features and to overfit. In a spliced crop, a part has to classify the person at its own height.
"""

import torch
from torch import Tensor

from cdpm.training.data.random_generator import RandomGenerator
from cdpm.training.recipe import SPLICE_PIECE_COUNT

SEAM_RANGES = ((0.17, 0.45), (0.5, 0.83))
"""The range of each seam's position, as fractions of the crop's height."""
FADE_HEIGHT = 0.05
"""The height of the cross-fade between two pieces, as a fraction of the crop's height."""
BAND_COUNT = 48
"""The number of horizontal bands in which a spliced crop is labelled."""


class Splice:
    """Permutes pieces among a `fraction` of a batch's groups of `group_size` crops of one person.

    A group stays one identity. All crops have the same seams, so every piece appears once.
    """

    def __init__(
        self, crop_count: int, group_size: int, fraction: float, generator: RandomGenerator
    ) -> None:
        # A batch is shuffled, so its first groups are a random sample.
        group_count = max(SPLICE_PIECE_COUNT, round(fraction * crop_count / group_size))
        indices = torch.arange(crop_count, device=generator.device)
        spliced_indices, unchanged_indices = indices.tensor_split([group_size * group_count])
        self.source_indices = torch.stack(
            [
                torch.cat([spliced_indices.roll(k * group_size), unchanged_indices])
                for k in range(SPLICE_PIECE_COUNT)
            ]
        )
        """(pieces, N): the crop from which each piece is taken."""
        self._seams = torch.cat([generator.draw_uniform(*limits, 1) for limits in SEAM_RANGES])

    def mix_images(self, images: Tensor) -> Tensor:
        """Splice (N, H, W, C) floats."""
        spliced_images, heights = images, self._get_band_centers(images.shape[1]).view(-1, 1, 1)
        for indices, seam in zip(self.source_indices[1:], self._seams, strict=True):
            weights = ((heights - seam) / FADE_HEIGHT + 0.5).clamp(0, 1)
            spliced_images = spliced_images.lerp(images[indices], weights)
        return spliced_images

    def mix_silhouettes(self, masks: Tensor) -> Tensor:
        """Splice (N, 1, h, w) masks. The result is zero if any of a crop's pieces has no mask."""
        is_complete = masks.flatten(1).any(1)[self.source_indices].all(0)
        return self.mix_images(masks.movedim(1, 3)).movedim(3, 1) * is_complete.view(-1, 1, 1, 1)

    def mix_boundaries(self, boundaries: Tensor) -> Tensor:
        return torch.stack([boundaries[:, 0], boundaries[self.source_indices[-1], 1]], 1)

    def mix_labels(self, labels: Tensor) -> Tensor:
        """Return (N,) batch-local labels, equal for two crops only if all their pieces' are."""
        piece_labels = labels[self.source_indices]
        return (piece_labels[:, :, None] == piece_labels[:, None]).all(0).int().argmax(1)

    def compute_band_labels(self, labels: Tensor, spans: Tensor) -> Tensor:
        """Return the (N, BAND_COUNT) class of each band between the (N, 2) heights in `spans`."""
        heights = torch.lerp(spans[:, :1], spans[:, 1:], self._get_band_centers(BAND_COUNT))
        return labels[self.source_indices].T.gather(1, torch.bucketize(heights, self._seams))

    def _get_band_centers(self, band_count: int) -> Tensor:
        return (torch.arange(band_count, device=self._seams.device) + 0.5) / band_count
