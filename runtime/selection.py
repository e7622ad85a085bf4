"""Which sliding window holds each part (section III-C), and which parts are inside the box.

The functions take NumPy arrays or torch tensors, and `xp` is the matching module. So the code that
Python runs in the split layout is the code that is traced into the fused graph.
"""

from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

Array = TypeVar("Array", bound=Any)
MIN_PEAK_WEIGHT = 0.1
"""The lower limit for the weight of a crop's most visible part."""


class Selection(msgspec.Struct, frozen=True):
    """The geometry of a model's sliding windows, and its threshold T."""

    rows: Annotated[int, msgspec.Meta(ge=1, le=64)]
    """Height of the feature map."""
    window: Annotated[int, msgspec.Meta(ge=1, le=64)]
    """Height of a window, in rows. Window r starts at row r."""
    threshold: float
    whole_body: bool = False
    """Only the first and last part are detected, and the rest is uniform: Baseline+V(G)."""
    visible_parts: bool = False
    """Each part's embedding is weighted by its visibility."""

    @property
    def parts(self) -> int:
        return self.rows // self.window

    @property
    def positions(self) -> int:
        """R, the number of windows."""
        return self.rows - self.window + 1

    def select_windows(self, scores: Array, offsets: Array, xp: Any = np) -> Array:
        """Select a window for each part: (N, K, R) scores and offsets give (N, K) int32 indices.

        Section III-C2: among the windows that score above T, the smallest absolute offset. If there
        is none, the highest score. (A single window above T also has the highest score.)
        """
        has_candidate = xp.amax(scores, axis=-1, keepdims=True) > self.threshold
        priority = xp.where(
            scores > self.threshold, -abs(offsets), xp.where(has_candidate, -2.0, scores)
        )
        is_best = priority >= xp.amax(priority, axis=-1, keepdims=True)
        # Engines differ in which of several equal values ArgMax returns, so take the lowest index.
        index = xp.arange(self.positions, dtype=xp.float32, **_get_device_argument(scores, xp))
        top_index = xp.amin(xp.where(is_best, index, self.positions - 1.0), axis=-1)
        return top_index.astype(np.int32) if xp is np else top_index.int()  # type: ignore[no-any-return]

    def compute_visibility(self, scores: Array, xp: Any = np) -> Array:
        """(N, K, R) scores to (N, K): 0 for a part outside the box, and 1 from a score of T up."""
        peak_scores = xp.amax(scores, axis=-1)
        return xp.clip(peak_scores / max(self.threshold, 1e-6), 0.0, 1.0)  # type: ignore[no-any-return]

    def weight_parts(self, embeddings: Array, scores: Array, xp: Any = np) -> Array:
        """With `visible_parts`, multiply each part of (N, D) `embeddings` by its visibility.

        If no part is visible, the ratios of the visibilities are rounding noise, which the L2
        normalisation would amplify. So below `MIN_PEAK_WEIGHT` the weights approach equality.
        """
        if not self.visible_parts:
            return embeddings
        visibility = self.compute_visibility(scores, xp)
        deficit = xp.clip(MIN_PEAK_WEIGHT - xp.amax(visibility, axis=-1, keepdims=True), 0.0, 1.0)
        dim = embeddings.shape[1]
        parts = embeddings.reshape(-1, self.parts, dim // self.parts)
        return (parts * (visibility + deficit)[..., None]).reshape(-1, dim)  # type: ignore[no-any-return]

    def compute_bounds(self, windows: Array, offsets: Array, xp: Any = np) -> Array:
        """Each part's top and bottom, (N, K, 2) from 0 to 1: its window, moved by its offset."""
        index = xp.arange(self.positions, **_get_device_argument(offsets, xp))
        shift = (offsets * (windows[..., None] == index)).sum(-1)
        top = xp.clip(windows + shift * self.window, 0, self.positions - 1) / self.rows
        bottom = top + self.window / self.rows
        if self.whole_body:
            upper_boundary = xp.minimum(top[:, :1], top[:, -1:])
            lower_boundary = xp.maximum(bottom[:, :1], bottom[:, -1:])
            return partition_uniformly(upper_boundary, lower_boundary, self.parts, xp)  # type: ignore[no-any-return]
        return xp.stack([top, bottom], -1)  # type: ignore[no-any-return]


def partition_uniformly[Array: Any](
    upper_boundary: Array, lower_boundary: Array, part_count: int, xp: Any = np
) -> Array:
    """Eq. 4: divide the interval between (N, 1) boundaries into equal parts, (N, K, 2)."""
    steps = (
        xp.arange(part_count + 1, dtype=xp.float32, **_get_device_argument(upper_boundary, xp))
        / part_count
    )
    edges = upper_boundary + (lower_boundary - upper_boundary) * steps
    return xp.stack([edges[:, :-1], edges[:, 1:]], -1)  # type: ignore[no-any-return]


def _get_device_argument(array: Any, xp: Any) -> dict[str, Any]:
    return {} if xp is np else {"device": array.device}
