from pathlib import Path

import numpy as np

from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.synthetic import draw_person


def create_empty_files(root, *names):
    """The readers decode only a few images, to detect frames, so empty files can stand in."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_labels(samples):
    return [(sample.person, sample.camera) for sample in samples]


def get_people(samples):
    return {sample.person for sample in samples}


def create_samples(people, cameras, prefix=""):
    rows = enumerate(zip(people, cameras, strict=True))
    return [Sample(Path(f"{prefix}{i}"), str(person), str(camera)) for i, (person, camera) in rows]


def normalize_rows(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def create_clusters(people, noise, seed, dim=32):
    centers = np.random.default_rng(0).normal(size=(people.max() + 1, dim))
    generator = np.random.default_rng(seed)
    return normalize_rows(centers[people] + noise * generator.normal(size=(len(people), dim)))


def draw_people(directory, people, shots):
    """Write `directory/<person>/<shot>.png`."""
    for person in people:
        (directory / str(person)).mkdir(parents=True, exist_ok=True)
        for shot in shots:
            draw_person(person, shot, 0.5).image.save(directory / str(person) / f"{shot}.png")
    return directory
