import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cdpm.training.data.annotation import Annotations
from cdpm.training.data.random_generator import RandomGenerator
from cdpm.training.data.splice import BAND_COUNT, Splice
from cdpm.training.recipe import Augmentation, Stage, load_recipe
from tests.training.helpers import CPU, build_loader, replace_model


@given(st.integers(3, 8), st.sampled_from([1, 2, 4]), st.floats(0, 1), st.integers(0, 99))
def test_group_stays_one_identity_and_no_piece_is_lost(group_count, group_size, fraction, seed):
    splice = Splice(group_count * group_size, group_size, fraction, RandomGenerator(seed, CPU))
    labels = torch.arange(group_count).repeat_interleave(group_size)
    bands = splice.compute_band_labels(labels, torch.tensor([[0.0, 1.0]]).expand(len(labels), 2))
    assert torch.equal(bands.sort(0).values, labels[:, None].expand(-1, BAND_COUNT))
    mixed_labels = splice.mix_labels(labels)
    assert torch.equal(mixed_labels[:, None] == mixed_labels, labels[:, None] == labels)
    piece_counts = [len(row.unique()) for row in bands]
    spliced_count = group_size * max(3, round(fraction * group_count))
    assert piece_counts.count(3) == len(labels) - piece_counts.count(1) == spliced_count


def test_one_person_in_two_groups_becomes_two_identities():
    labels = Splice(4, 1, 0.75, RandomGenerator(0, CPU)).mix_labels(torch.tensor([5, 6, 7, 5]))
    assert len(labels.unique()) == 4


@pytest.mark.parametrize("vertical", ["parts", "none"])
def test_band_labels_follow_the_pixels_that_the_parts_divide(crops, vertical):
    recipe = replace_model(load_recipe("edge"), vertical=vertical, width=16)
    annotations = Annotations(np.float32([[0.2, 0.9]] * 24), np.full(24, True))
    loader = build_loader(recipe, crops, annotations=annotations)
    crop_store = loader.crop_store
    crop_store._cache[:] = torch.tensor(10 * crop_store.training_set.labels).view(-1, 1, 1, 1)
    augment = Augmentation(shift=0.1, zoom=0.2, erase=0, splice=1)
    batch = loader.get_batch(0, Stage(epochs=1, lr=1, augment=augment))
    heights = ((torch.arange(BAND_COUNT) + 0.5) / BAND_COUNT).expand(48, -1)
    if vertical == "parts":
        heights = torch.lerp(*batch.boundaries.T[..., None], heights)
    pixel_labels = batch.images[:, 0, :, 8].gather(1, (192 * heights).long().clamp(0, 191)) / 10
    mismatch_counts = ((pixel_labels - batch.band_labels).abs() > 0.01).sum(1)
    assert mismatch_counts.max() <= (9 if vertical == "parts" else 7)  # The two cross-fades.
    assert ((pixel_labels - batch.band_labels[:, :1]).abs() > 0.01).float().mean() > 0.4


def test_crop_with_an_unannotated_piece_has_no_annotation():
    splice = Splice(4, 1, 1, RandomGenerator(0, CPU))
    masks, spans = torch.ones(4, 1, 8, 4), torch.tensor([[0.1, 0.9]] * 4)
    masks[0], spans[0] = 0, torch.nan
    assert splice.mix_silhouettes(masks).mean((1, 2, 3)).tolist() == [0, 0, 0, 1]
    assert splice.mix_boundaries(spans).isnan().any(1).tolist() == [True, False, True, False]
