"""A MOT sequence (`img1/`, `det/det.txt` and `gt/gt.txt`), and scores of tracks on it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.preprocess.images import load_image

MIN_IOU = 0.5


def read_sequence_frames(sequence: Path) -> Iterator[np.ndarray]:
    """Yield each frame as an RGB array."""
    for path in sorted((sequence / "img1").glob("*.jpg")):
        yield np.ascontiguousarray(load_image(path)[0])


def score_tracks(sequence: Path, rows: np.ndarray) -> dict[str, float]:
    """Score (N, 6+) `rows` of frame, id, left, top, width and height against `gt/gt.txt`."""
    import motmetrics

    labels = read_mot_file(sequence / "gt" / "gt.txt")
    labels = labels[labels[:, 6] != 0]  # MOTChallenge's flag for a box to ignore.
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for number in np.union1d(labels[:, 0], rows[:, 0]):
        expected, actual = labels[labels[:, 0] == number], rows[rows[:, 0] == number]
        overlaps = motmetrics.distances.boxiou(expected[:, None, 2:6], actual[None, :, 2:6])
        distances = np.where(overlaps >= MIN_IOU, 1 - overlaps, np.nan)
        accumulator.update(expected[:, 1], actual[:, 1], distances)
    scores = motmetrics.metrics.create().compute(accumulator, metrics=["idf1", "num_switches"])
    return {
        "idf1": 100 * float(scores.idf1.iloc[0]),
        "switch_count": int(scores.num_switches.iloc[0]),
        "person_count": len(np.unique(rows[:, 1])),
    }
