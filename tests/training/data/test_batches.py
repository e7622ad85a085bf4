"""Sampling, and the assembly of batches."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cdpm.runtime.evaluation.samples import Sample
from cdpm.training.data.annotation import Annotations
from cdpm.training.data.boundaries import predict_boundaries
from cdpm.training.data.sampler import BatchSampler
from cdpm.training.data.training_set import HELD_OUT, UNLABELED, TrainingSet
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.recipe import Augmentation, Sampling, Stage, load_recipe
from tests.training.helpers import build_loader, draw_people, replace_model

RECIPE = replace_model(load_recipe("edge"), height=96, width=16)
UNCHANGED = Augmentation(flip=0, shift=0, erase=0)


def build_stage(trains="all", **settings):
    return Stage(epochs=1, lr=1, trains=trains, augment=replace(UNCHANGED, **settings))


def build_training_set(labels, dataset_indices=None):
    labels = np.array(labels)
    dataset_indices = 0 * labels if dataset_indices is None else np.array(dataset_indices)
    return TrainingSet([Sample(Path(), "", "")] * len(labels), dataset_indices, labels, 10)


@given(
    st.lists(st.integers(HELD_OUT, 9), max_size=80),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0, 0.5]),
)
def test_batches_are_groups_of_one_person_without_held_out_crops(labels, per_person, balance):
    training_set = build_training_set([0, *labels])
    sampler = BatchSampler(training_set, Sampling(8, per_person, balance=balance), seed=0)
    groups = np.stack([sampler.get_indices(i) for i in range(12)]).reshape(-1, per_person)
    group_labels = training_set.labels[groups]
    assert groups.size == 12 * 8
    assert (group_labels == group_labels[:, :1]).all()
    assert (groups == groups[:, :1])[group_labels == UNLABELED].all()
    assert HELD_OUT not in group_labels


def test_balance_and_first_data_share_set_the_sampling_rates():
    training_set = build_training_set([0] * 4 + [1] * 64 + [2] * 16, [0] * 4 + [1] * 80)
    sampler = BatchSampler(training_set, Sampling(42, 2, balance=0.5, first_data_share=0.4), seed=0)
    labels = training_set.labels[[sampler.get_indices(i) for i in range(200)]]
    assert np.bincount(labels.ravel()) / labels.size == pytest.approx([0.4, 0.4, 0.2], abs=0.03)


def test_imprinting_crops_cover_every_class():
    training_set = build_training_set([0] * 50 + [UNLABELED, 1, 2, 2])
    assert sorted(training_set.labels[training_set.select_per_class(5)]) == [0, 0, 1, 2, 2]


def test_decoding_on_demand_gives_the_same_batches(crops, monkeypatch):
    expected = build_loader(RECIPE, crops).get_batch(3, RECIPE.stages[0]).images
    monkeypatch.setattr("cdpm.training.data.crop_store._get_cache_limit_bytes", lambda: 0)
    assert torch.equal(build_loader(RECIPE, crops).get_batch(3, RECIPE.stages[0]).images, expected)


def test_stage_augmentation_replaces_the_recipes_and_is_scaled_at_the_end(crops):
    loader, stage = (
        build_loader(RECIPE, crops),
        replace(build_stage(grey=1.0), final_augment_scale=0),
    )
    original = loader.crop_store.get_crops(loader.sampler.get_indices(0)).permute(0, 3, 1, 2)
    assert loader.get_batch(0, stage, 0.89).images.std(1).max() == 0
    assert (loader.get_batch(0, stage, 0.9).images - original).abs().max() < 0.01


@pytest.mark.parametrize("key", ["dye", "blend"])
@pytest.mark.parametrize(
    ("has_teacher", "trains", "is_applied"),
    [(False, "all", False), (True, "all", True), (True, "ide", False)],
)
def test_identity_changing_augmentation_needs_a_teacher(
    key, has_teacher, trains, is_applied, crops
):
    loader = build_loader(RECIPE, crops, has_teacher=has_teacher)
    original_batch, augmented_batch = (
        loader.get_batch(0, build_stage(trains, **{key: p})) for p in (0.0, 1.0)
    )
    assert ((original_batch.images - augmented_batch.images).abs().mean() > 1) == is_applied


def test_people_compete_only_within_their_data_set(crops, tmp_path):
    """Both labelled sets name their people p0, p1 and so on."""
    other_directory = draw_people(tmp_path / "other", person_count=2, crop_count=4, first_person=20)
    unlabeled_directory = (
        draw_people(tmp_path / "flat", person_count=1, crop_count=2, first_person=30) / "p0"
    )
    loader = build_loader(RECIPE, crops, other_directory, unlabeled_directory)
    batch = loader.get_batch(0, build_stage())
    dataset_indices = loader.crop_store.training_set.dataset_indices[loader.sampler.get_indices(0)]
    masks = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1], [0] * 6]).bool()
    assert set(dataset_indices) == {0, 1, 2}
    assert torch.equal(batch.class_mask, masks[dataset_indices])
    is_same_labeled_set = (dataset_indices[:, None] == dataset_indices) & (dataset_indices < 2)
    assert np.array_equal(batch.pair_mask, is_same_labeled_set)

    spliced_batch = loader.get_batch(0, build_stage(splice=1.0))
    is_labeled = spliced_batch.class_mask.any(1)
    assert spliced_batch.class_mask.gather(1, spliced_batch.band_labels)[is_labeled].all()
    assert 0 < is_labeled.sum() < (dataset_indices < 2).sum()


def test_crop_with_a_missing_part_gets_uniform_stripes(crops):
    spans = np.float32([(np.nan, np.nan)] * 6 + [(0.2, 0.9)] * 18)
    loader = build_loader(RECIPE, crops, annotations=Annotations(spans, np.full(24, True)))
    batch = loader.get_batch(0, build_stage(shift=0.05))
    is_missing = batch.labels == 0
    assert torch.equal(batch.has_boundaries, ~is_missing)
    assert batch.boundaries[is_missing].unique(dim=0).tolist() == [[0, 1]]
    assert (batch.boundaries[~is_missing] - torch.tensor([0.2, 0.9])).abs().max() <= 0.0501


@pytest.mark.parametrize("visible_parts", [False, True])
def test_unchanged_boxes_train_the_head_only_under_visible_parts(crops, visible_parts):
    loader = build_loader(replace_model(RECIPE, visible_parts=visible_parts), crops)
    batch = loader.get_batch(0, build_stage(loosen=0.3, truncate=0.3))
    is_reframed = (batch.boundaries != torch.tensor([0, 1])).any(1)
    assert not is_reframed.all()
    assert torch.equal(batch.has_boundaries, is_reframed | visible_parts)


def test_only_crops_without_annotation_get_predicted_boundaries(crops, bundle):
    predictor, recipe = load_checkpoint(bundle).network(), replace(RECIPE, sampling=Sampling(24))
    annotations = Annotations(np.float32([(0.25, 0.75)] * 24), np.arange(24) < 6)
    loader = build_loader(recipe, crops, annotations=annotations, predictor=predictor)
    batch = loader.get_batch(0, build_stage())
    expected = predict_boundaries(
        predictor, loader.crop_store.get_crops(loader.sampler.get_indices(0))
    )
    expected[batch.labels == 0] = torch.tensor([0.25, 0.75])
    assert torch.equal(batch.has_boundaries, expected.isfinite().all(1))
    assert batch.has_boundaries.sum() > 12
    torch.testing.assert_close(
        batch.boundaries[batch.has_boundaries], expected[batch.has_boundaries]
    )
