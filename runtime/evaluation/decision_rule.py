"""The stored calibration that decides whether a query's best score identifies a person."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec
import numpy as np

from cdpm.runtime.errors import CdpmError

ThresholdTable = Annotated[
    tuple[tuple[Annotated[int, msgspec.Meta(ge=1)], float], ...], msgspec.Meta(min_length=1)
]
"""Pairs of a gallery size and its cosine threshold, in ascending order of size."""


class CameraThresholds(msgspec.Struct, frozen=True):
    any_camera: ThresholdTable
    cross_camera: ThresholdTable
    """For entries that are known to come from another camera than the query."""

    def interpolate(self, gallery_size: int, cross_camera: bool) -> float:
        table = self.cross_camera if cross_camera else self.any_camera
        sizes, thresholds = zip(*table, strict=True)
        return float(np.interp(np.log2(max(gallery_size, 1)), np.log2(sizes), thresholds))


class ConditionRule(msgspec.Struct, frozen=True):
    """Thresholds for degraded queries, such as grayscale ones, and a linear probe for them."""

    thresholds: CameraThresholds
    weights: tuple[float, ...]
    bias: float

    def estimate_membership(self, queries: np.ndarray) -> np.ndarray:
        """Return (N,) values from 0 (not degraded) to 1 (degraded) for (N, D) unit `queries`."""
        membership: np.ndarray = queries @ np.array(self.weights, np.float32) + self.bias
        return membership.clip(0, 1)


class ThresholdCalibration(msgspec.Struct, frozen=True):
    """Thresholds for one model and one false match rate. It holds no person's embedding."""

    color: CameraThresholds
    conditions: dict[str, ConditionRule] = {}
    max_useful_size: int | None = None
    """In a larger gallery, the thresholds miss almost every enrolled person."""
    counts_people: bool = True
    """Whether a gallery's size is its number of people. Gallery format 1 counted entries."""
    version: Literal[2] = 2

    @classmethod
    def from_thresholds(cls, thresholds: Mapping[int, float], counts_people: bool = True) -> Self:
        """Build a calibration that depends only on the gallery size, the key of `thresholds`."""
        table = tuple(sorted((int(size), float(value)) for size, value in thresholds.items()))
        return cls(CameraThresholds(table, table), counts_people=counts_people)

    @classmethod
    def from_json(cls, text: str) -> "ThresholdCalibration":
        """Parse the output of `to_json`, or the bare table that gallery format 1 stored."""
        try:
            decoded_value: ThresholdCalibration | ThresholdTable = msgspec.json.decode(
                text, type=ThresholdCalibration | ThresholdTable
            )
        except (msgspec.DecodeError, TypeError) as error:
            raise CdpmError(
                f"The saved thresholds are invalid ({error}). Run cdpm threshold again."
            ) from error
        if isinstance(decoded_value, ThresholdCalibration):
            return decoded_value
        return cls.from_thresholds(dict(decoded_value), counts_people=False)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def get_threshold(self, gallery_size: int, cross_camera: bool = False) -> float:
        """Return the cosine threshold for color queries."""
        return self.color.interpolate(gallery_size, cross_camera)

    def compute_thresholds(
        self, queries: np.ndarray, gallery_size: int, cross_camera: bool = False
    ) -> np.ndarray:
        """Return (N,) cosine thresholds for (N, D) unit `queries`, in any condition."""
        color_threshold = self.get_threshold(gallery_size, cross_camera)
        thresholds = np.full(len(queries), color_threshold)
        for rule in self.conditions.values():
            threshold_increase = (
                rule.thresholds.interpolate(gallery_size, cross_camera) - color_threshold
            )
            thresholds = np.maximum(
                thresholds, color_threshold + threshold_increase * rule.estimate_membership(queries)
            )
        return thresholds

    def is_outgrown(self, gallery_size: int) -> bool:
        """Return whether the thresholds reject almost every match in a gallery of this size."""
        if self.max_useful_size is None:
            return self.get_threshold(gallery_size) >= 1
        return gallery_size > self.max_useful_size
