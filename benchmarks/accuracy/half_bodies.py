"""Accuracy when a query shows only the top half of a person, as at a counter or a doorway."""

from dataclasses import replace

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.metrics import Scores, compute_scores
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.runtime.preprocess.images import load_image


def select_people(dataset: Dataset, person_count: int) -> Dataset:
    """Keep `person_count` evenly spaced people: for 100 of Market-1501's, every seventh."""
    people = list(dict.fromkeys(sample.person for sample in dataset.query))
    selected_people = set(people[:: max(1, len(people) // person_count)][:person_count])
    return replace(
        dataset,
        query=[sample for sample in dataset.query if sample.person in selected_people],
        gallery=[sample for sample in dataset.gallery if sample.person in selected_people],
    )


def measure_half_bodies(embedder: Embedder, dataset: Dataset) -> dict[str, Scores]:
    """Score whole queries, and their top halves, against the whole gallery crops."""
    gallery_embeddings = embedder.embed([sample.path for sample in dataset.gallery])
    crops = [load_image(sample.path)[0] for sample in dataset.query]
    variants = {"whole": crops, "top_half": [crop[: len(crop) // 2] for crop in crops]}
    return {
        name: compute_scores(
            embedder.embed(queries, color="rgb"), dataset.query, gallery_embeddings, dataset.gallery
        )
        for name, queries in variants.items()
    }
