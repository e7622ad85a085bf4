"""Accuracy on cameras that a model never saw: VIPeR, PRID, GRID and i-LIDS, and WARD for tuning.

PRID, GRID and i-LIDS are read as PETA (Deng et al., 2014) distributes them.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.image_discovery import find_images
from cdpm.runtime.messages import quote_path

EmbedFunction = Callable[[Sequence[Path]], np.ndarray]
TEST_SETS = ("viper", "prid", "grid", "ilids")
DIRECTORY_NAMES = {
    "viper": "VIPeR",
    "prid": "PRID",
    "grid": "GRID",
    "ilids": "i-LID",
    "ward": "WARD",
}
QUERY_PERSON_COUNTS = {"viper": 316, "prid": 100, "grid": 125, "ilids": 60}
MAX_PAIRED_PERSON = {"prid": 200, "grid": 250}
"""People with higher numbers have no match. Those on the gallery side are distractors."""
SPLIT_COUNT = 20
WARD_FILE_STEP = 4
QUERY_SIDE, GALLERY_SIDE = "a", "b"


def measure_unseen_cameras(
    models: Mapping[str, EmbedFunction], data_directory: Path, set_names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Return each model's `<set>_rank1` and `<set>_map`, and `mean_rank1` of `TEST_SETS`."""
    samples_by_set = {name: list_samples(data_directory, name) for name in set_names}
    scores_by_model: dict[str, dict[str, float]] = {}
    for model_name, embed in models.items():
        row = scores_by_model[model_name] = {}
        for name, samples in samples_by_set.items():
            embeddings = embed([sample.path for sample in samples])
            row[f"{name}_rank1"], row[f"{name}_map"] = score_set(name, embeddings, samples)
        if set(TEST_SETS) <= set(set_names):
            row["mean_rank1"] = float(np.mean([row[f"{name}_rank1"] for name in TEST_SETS]))
    return scores_by_model


def list_samples(data_directory: Path, name: str) -> list[Sample]:
    """Return a set's samples. Except in WARD, the camera is `QUERY_SIDE` or `GALLERY_SIDE`."""
    directory = _find_set_directory(data_directory, DIRECTORY_NAMES[name])
    pattern = r"(\d{4})(\d{4})\d{4}\." if name == "ward" else r"(\d+)_(\w+)"
    matches = {path: re.match(pattern, path.name) for path in sorted(find_images(directory))}
    samples = [Sample(path, str(int(m[1])), m[2]) for path, m in matches.items() if m]
    if not samples:
        raise CdpmError(f"{quote_path(directory)} has no images with {name}'s file names.")
    if name == "ward":
        return samples[::WARD_FILE_STEP]

    def is_gallery_side(index: int, sample: Sample) -> bool:
        if name == "viper":
            return sample.path.parent.name == "cam_b"
        if name == "prid":
            return sample.camera == "b"
        is_repeat = index > 0 and samples[index - 1].person == sample.person
        return is_repeat or int(sample.person) > MAX_PAIRED_PERSON.get(name, np.inf)

    return [
        replace(sample, camera=GALLERY_SIDE if is_gallery_side(index, sample) else QUERY_SIDE)
        for index, sample in enumerate(samples)
    ]


def _find_set_directory(data_directory: Path, name: str) -> Path:
    for prefix in ("", "*/", "*/*/"):
        for path in sorted(data_directory.glob(f"{prefix}{name}/", case_sensitive=False)):
            return path
    raise CdpmError(
        f"--data {quote_path(data_directory)} has no directory {name} within three levels. "
        "Add it, or name the other sets with --sets."
    )


def score_set(name: str, embeddings: np.ndarray, samples: Sequence[Sample]) -> tuple[float, float]:
    """Return rank-1 and mAP: for WARD of every crop, otherwise the mean over random splits."""
    if name == "ward":
        scores = compute_scores(embeddings, samples, embeddings, samples)
        return float(scores.cmc[0]), scores.map
    split_scores = [
        compute_scores(
            embeddings[query],
            [replace(samples[index], camera=QUERY_SIDE) for index in query],
            embeddings[gallery],
            [replace(samples[index], camera=GALLERY_SIDE) for index in gallery],
        )
        for query, gallery in _iterate_splits(name, samples)
    ]
    return float(np.mean([s.cmc[0] for s in split_scores])), float(
        np.mean([s.map for s in split_scores])
    )


def _iterate_splits(
    name: str, samples: Sequence[Sample]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query indices and the gallery indices of each random split."""
    people = np.array([int(sample.person) for sample in samples])
    is_gallery = np.array([sample.camera == GALLERY_SIDE for sample in samples])
    is_distractor = people > MAX_PAIRED_PERSON.get(name, np.inf)
    paired_people = np.intersect1d(people[~is_gallery & ~is_distractor], people[is_gallery])
    generator = np.random.default_rng(0)
    for _ in range(SPLIT_COUNT):
        test_people = generator.permutation(paired_people)[: QUERY_PERSON_COUNTS[name]]
        if name == "ilids":  # It names no cameras, so any two images of a person are a pair.
            pairs = np.array(
                [generator.permutation(np.flatnonzero(people == p))[:2] for p in test_people]
            )
            yield pairs[:, 0], pairs[:, 1]
        else:
            is_tested = np.isin(people, test_people)
            yield (
                np.flatnonzero(is_tested & ~is_gallery),
                np.flatnonzero((is_tested | is_distractor) & is_gallery),
            )
