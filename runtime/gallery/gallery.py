"""Known people's embeddings in one SQLite file, searched exactly."""

import os
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.gallery import validation
from cdpm.runtime.gallery.people import PeopleMixin
from cdpm.runtime.gallery.records import Label, Match, PersonMatch
from cdpm.runtime.gallery.replica import UNKNOWN_CAMERA, Replica
from cdpm.runtime.messages import quote_path

type Time = datetime | float

_parse_calibration = lru_cache(4)(ThresholdCalibration.from_json)


class Gallery(PeopleMixin):
    """Open `path`, or with an `embedder` create it.

    A gallery belongs to one model, in any precision and on any back end. Without an `embedder` it
    can be read, searched, edited and erased from, but not added to. Threads and processes may
    share it.
    """

    def add(
        self,
        vectors: ArrayLike,
        labels: Label | Sequence[Label],
        *,
        camera: Any = None,
        time: Any = None,
        source: Any = None,
        box: ArrayLike | None = None,
        frame: Any = None,
        crop: Any = None,
        replaces: int | Iterable[int] = (),
    ) -> list[int]:
        """Store (N, D) embeddings atomically and durably, and return their entry ids.

        Each argument but `box` and `replaces` is one value, or one for each row. `time` defaults to
        now. `source` is the crop's file; or, with (N, 4) `box`, a frame's file or a video, whose
        `frame` counts from 1. A crop file that is wider than it is tall needs `box="whole"`.
        `crop` is an encoded image to store. The entries in `replaces` are erased in the same step.
        """
        return self._validate_and_add(
            vectors,
            labels,
            camera=camera,
            time=time,
            source=source,
            box=box,
            frame=frame,
            crop=crop,
            replaces=replaces,
            check_label=validation.check_label,
        )[0]

    def search(
        self,
        vectors: ArrayLike,
        k: int = 5,
        *,
        camera: Any = None,
        since: Time | None = None,
        before: Time | None = None,
    ) -> list[list[Match]]:
        """Return each row's `k` best entries by cosine, best first. A row of zeros has none.

        The filters keep the entries of one `camera` or a list, with `since <= time < before`.
        """
        return [
            [Match(entry_id, label, score) for _, label, score, entry_id in matches]
            for matches in self._search_entries(vectors, k, camera, since, before, per_person=False)
        ]

    def search_people(
        self,
        vectors: ArrayLike,
        k: int = 5,
        *,
        camera: Any = None,
        since: Time | None = None,
        before: Time | None = None,
    ) -> list[list[PersonMatch]]:
        """As `search`, but return `k` distinct people, each scored by their best entry."""
        return [
            list(map(PersonMatch._make, matches))
            for matches in self._search_entries(vectors, k, camera, since, before, per_person=True)
        ]

    def identify(
        self, vectors: ArrayLike, threshold: float | None = None, *, camera: Any = None
    ) -> list[Label | None]:
        """Return each row's best labelled person if they reach the threshold, or else `None`.

        Without `threshold`, the saved calibration applies. With the `camera` that saw the rows,
        entries from other cameras get its cross-camera threshold.
        """
        queries, valid_mask = validation.normalize_embeddings(vectors, self.dim)
        with self.store.database.lock:
            replica = self._load_replica()
            is_labeled = replica.index.attributes["is_labeled"]
            masks: list[np.ndarray | None] = [None if is_labeled.all() else is_labeled]
            if threshold is not None:
                validation.check_threshold(threshold)
                thresholds = [np.full(len(queries), threshold)]
            else:
                thresholds = [self._compute_thresholds(queries, replica)]
                if camera is not None:
                    is_other_camera = replica.index.attributes["camera"] != UNKNOWN_CAMERA
                    is_other_camera &= ~replica.get_camera_mask(validation.check_camera(camera))
                    masks = [is_labeled & ~is_other_camera, is_labeled & is_other_camera]
                    thresholds.append(self._compute_thresholds(queries, replica, cross_camera=True))
            labels = []
            for query_index, mask_matches in enumerate(replica.index.search(queries, 1, masks)):
                accepted_matches = [
                    (scores[0], int(attributes["person_id"][0]))
                    for (attributes, scores), query_thresholds in zip(
                        mask_matches, thresholds, strict=True
                    )
                    if valid_mask[query_index]
                    and len(scores)
                    and scores[0] >= query_thresholds[query_index]
                ]
                labels.append(
                    replica.labels[max(accepted_matches)[1]] if accepted_matches else None
                )
            return labels

    @property
    def calibration(self) -> ThresholdCalibration | None:
        """What `cdpm threshold` saved. A change of model deletes it."""
        calibration_json = self.store.read(lambda tables: tables.get_setting("thresholds"))
        return None if calibration_json is None else _parse_calibration(calibration_json)

    @property
    def has_thresholds(self) -> bool:
        return self.store.read(lambda tables: tables.get_setting("thresholds")) is not None

    @property
    def threshold(self) -> float | None:
        """The saved threshold for color queries, for the current number of labelled people."""
        if (calibration := self.calibration) is None:
            return None
        with self.store.database.lock:
            gallery_size = self._get_calibrated_size(calibration, self._load_replica())
        return calibration.get_threshold(gallery_size)

    def compute_thresholds(self, vectors: ArrayLike) -> np.ndarray:
        """Return the saved threshold for each row. It is higher for a grayscale crop's."""
        queries, _ = validation.normalize_embeddings(vectors, self.dim)
        with self.store.database.lock:
            return self._compute_thresholds(queries, self._load_replica())

    def save_calibration(self, calibration: ThresholdCalibration) -> None:
        self.store.write(lambda tables: tables.save_setting("thresholds", calibration.to_json()))

    def remove(self, label: Label) -> int:
        """Erase the person with this label, and return the number of their entries."""
        return self.store.erase(
            lambda t: t.select_rows_of_people(self._find_people_by_label(t, label))
        )

    def remove_ids(self, ids: int | Iterable[int]) -> int:
        """Erase the entries with these ids, and return how many existed."""
        entry_ids = validation.check_ids(ids)
        return self.store.erase(lambda tables: tables.select_rows(entry_ids))

    def forget(self, *, before: Time, keep_labeled: bool = False) -> int:
        """Erase the entries older than `before`, and return their number.

        With `keep_labeled`, erase only those of people who have no label.
        """
        seconds = validation.check_time(before)
        return self.store.erase(lambda t: t.select_rows_before(seconds, bool(keep_labeled)))

    def _search_entries(
        self,
        vectors: ArrayLike,
        k: int,
        camera: Any,
        since: Time | None,
        before: Time | None,
        per_person: bool,
    ) -> list[list[tuple[int, Label | None, float, int]]]:
        k = validation.check_match_count(k)
        queries, valid_mask = validation.normalize_embeddings(vectors, self.dim)
        with self.store.database.lock:
            replica = self._load_replica()
            mask = _build_filter_mask(replica, camera, since, before)
            return [
                [
                    (person_id, replica.labels.get(person_id), score, entry_id)
                    for (entry_id, person_id, *_), score in zip(
                        attributes.tolist(), scores.tolist(), strict=True
                    )
                    if is_valid
                ]
                for is_valid, ((attributes, scores),) in zip(
                    valid_mask, replica.index.search(queries, k, [mask], per_person), strict=True
                )
            ]

    def _compute_thresholds(
        self, queries: np.ndarray, replica: Replica, cross_camera: bool = False
    ) -> np.ndarray:
        if (calibration := self.calibration) is None:
            raise CdpmError(
                "threshold is None and the gallery has no saved threshold. Calibrate one with: "
                f"cdpm threshold --data LABELLED_CROPS --gallery {quote_path(self.path)}"
            )
        gallery_size = self._get_calibrated_size(calibration, replica)
        return calibration.compute_thresholds(queries, gallery_size, cross_camera)

    def _get_calibrated_size(self, calibration: ThresholdCalibration, replica: Replica) -> int:
        gallery_size = len(replica.labels)
        if not calibration.counts_people:
            gallery_size = int(np.count_nonzero(replica.index.attributes["is_labeled"]))
        if calibration.is_outgrown(gallery_size):
            warnings.warn(
                f"Gallery {quote_path(self.path)} has size {gallery_size}, which exceeds its "
                "calibrated range: the saved threshold rejects almost every match. Erase people, "
                "or run cdpm threshold with more people or a higher --false-match-rate.",
                skip_file_prefixes=(os.path.dirname(__file__),),
            )
        return gallery_size


def _build_filter_mask(
    replica: Replica, camera: Any, since: Time | None, before: Time | None
) -> np.ndarray | None:
    if camera is None and since is None and before is None:
        return None
    times = replica.index.attributes["time"]
    start, end = validation.check_time_range(since, before)
    mask: np.ndarray = (times >= start) & (times < end)
    if camera is not None:
        camera_mask = np.zeros_like(mask)
        for name in camera if isinstance(camera, list | tuple | set | np.ndarray) else [camera]:
            camera_mask |= replica.get_camera_mask(validation.check_camera(name))
        mask &= camera_mask
    return mask
