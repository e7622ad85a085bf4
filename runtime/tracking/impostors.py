"""How high different people score, which depends on the model and on the camera."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.synthetic import draw_person

PRIOR_FIGURE_COUNT = 16
PRIOR_WEIGHT = 4.0
"""The prior counts as this many observed pairs."""
MAX_WEIGHT = 500.0
"""Older pairs decay exponentially beyond this count, so that changes of lighting are followed."""
MIN_DEVIATION = 0.1


def fisher_transform(cosines: Any) -> NDArray[np.float32]:
    """Return atanh of `cosines`, whose distribution is closer to normal near 1."""
    transformed: NDArray[np.float32] = np.arctanh(np.clip(cosines, -0.999, 0.999))
    return transformed


@dataclass
class ImpostorStatistics:
    """The running mean and variance of Fisher-transformed scores between different people."""

    mean: float
    variance: float
    weight: float = PRIOR_WEIGHT

    @property
    def deviation(self) -> float:
        return max(float(np.sqrt(self.variance)), MIN_DEVIATION)

    def update(self, cosines: NDArray[np.float32], pair_weight: float = 1.0) -> None:
        """Add the scores of pairs that were visible together, each with `pair_weight`."""
        if not cosines.size:
            return
        scores, weight = fisher_transform(cosines), pair_weight * cosines.size
        fraction, difference = weight / (self.weight + weight), float(scores.mean()) - self.mean
        self.mean += fraction * difference
        self.variance += fraction * (
            float(scores.var()) + (1 - fraction) * difference**2 - self.variance
        )
        self.weight = min(self.weight + weight, MAX_WEIGHT)

    def standardize(self, cosines: Any) -> NDArray[np.float32]:
        """Return how many standard deviations `cosines` lie above the impostor mean."""
        return (fisher_transform(cosines) - self.mean) / self.deviation

    def compute_threshold(self, z_score: float) -> float:
        """Return the cosine that `standardize` maps to `z_score`."""
        return float(np.tanh(self.mean + z_score * self.deviation))


class ImpostorBaselines:
    """`ImpostorStatistics` for each camera, in color and in grayscale (night mode).

    Each starts from the model's scores between synthetic figures. They resemble each other more
    than real people do, so a camera with no simultaneous tracks yet errs towards new ids.
    """

    def __init__(self, embedder: Embedder, view: str | None = None) -> None:
        self._embedder, self._view = embedder, view
        self._priors: dict[bool, ImpostorStatistics] = {}
        self._statistics: dict[tuple[str | None, bool], ImpostorStatistics] = {}

    def get_statistics(self, camera: str | None, is_gray: bool = False) -> ImpostorStatistics:
        if (camera, is_gray) not in self._statistics:
            if is_gray not in self._priors:
                self._priors[is_gray] = self._estimate_prior(is_gray)
            self._statistics[camera, is_gray] = replace(self._priors[is_gray])
        return self._statistics[camera, is_gray]

    def _estimate_prior(self, is_gray: bool) -> ImpostorStatistics:
        figures = [figure.convert("L" if is_gray else "RGB") for figure in _draw_prior_figures()]
        embeddings = self._embedder.embed(figures, view=self._view)
        scores = fisher_transform((embeddings @ embeddings.T)[np.triu_indices(len(figures), 1)])
        return ImpostorStatistics(float(scores.mean()), float(scores.var()))


@cache
def _draw_prior_figures() -> list[Image.Image]:
    return [draw_person(person, 0).image for person in range(PRIOR_FIGURE_COUNT)]
