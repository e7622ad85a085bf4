import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.synthetic import draw_person
from cdpm.training.data.augment import augment_crops
from cdpm.training.data.random_generator import RandomGenerator
from cdpm.training.recipe import Augmentation
from tests.training.helpers import CPU

SHAPE_KEYS = ("shift", "zoom", "erase_with", "loosen_annotated", "splice")


def apply_augmentation(crops, span=(0.0, 1.0), seed=0, **settings):
    settings = Augmentation(**{"flip": 0, "shift": 0, "erase": 0} | settings)
    boundaries = torch.tensor([span] * len(crops))
    return augment_crops(crops, boundaries, None, settings, RandomGenerator(seed, CPU))


@pytest.fixture(scope="module")
def person_crops():
    return torch.tensor(np.stack([read_crop(draw_person(i, 0).image, (96, 32)) for i in range(8)]))


@pytest.mark.parametrize("key", sorted(set(Augmentation.__struct_fields__) - set(SHAPE_KEYS)))
def test_each_probability_key_changes_the_pixels_within_their_range(person_crops, key):
    original_images = person_crops.permute(0, 3, 1, 2)
    assert (apply_augmentation(person_crops).images - original_images).abs().max() < 0.01
    images = apply_augmentation(person_crops, **{key: 1.0}).images
    assert (images - original_images).abs().mean() > 0.5
    assert -0.01 < images.min() <= images.max() < 255.01


@pytest.mark.parametrize("settings", [{}, {"loosen": 1}, {"truncate": 1}, {"pad": 1, "narrow": 1}])
def test_boundaries_follow_the_pixels(settings):
    crops = torch.zeros(32, 200, 40, 3, dtype=torch.uint8)
    crops[:, 60:130, 14:26] = 255
    images, boundaries, _ = apply_augmentation(crops, (0.3, 0.65), shift=0.1, zoom=0.2, **settings)
    assert boundaries.std(0).min() > 0.02
    rows, (tops, bottoms) = torch.arange(200), 200 * boundaries.T[..., None]
    columns = images[:, 0, :, 12:28].amax(2)
    assert columns[(rows > tops + 3) & (rows < bottoms - 4)].min() > 200
    is_just_outside = ((rows - tops + 5).abs() < 1) | ((rows - bottoms - 4).abs() < 1)
    assert images[:, 0, :, 20][is_just_outside].max() < 50


def test_truncation_moves_one_boundary_outside_the_box(person_crops):
    _, boundaries, is_reframed = apply_augmentation(person_crops, truncate=1)
    assert ((boundaries[:, 0] < -0.1) ^ (boundaries[:, 1] > 1.1)).all()
    assert is_reframed.all()


@pytest.mark.parametrize(("key", "sign"), [("blur", -1), ("downscale", -1), ("sharpen", 1)])
def test_filter_changes_every_crops_sharpness_in_one_direction(person_crops, key, sign):
    initial_sharpness, filtered_sharpness = (
        images.diff(dim=2).square().mean((1, 2, 3))
        for images in (
            apply_augmentation(person_crops).images,
            apply_augmentation(person_crops, **{key: 1}).images,
        )
    )
    assert ((filtered_sharpness - initial_sharpness).sign() == sign).all()


def test_grey_crops_have_equal_channels_despite_other_augmentations(person_crops):
    images = apply_augmentation(person_crops, grey=1, colour_cast=1, noise=1, compress=1).images
    assert images.std(1).max() == 0


def test_compression_keeps_the_image_recognizable(person_crops):
    images = apply_augmentation(person_crops, compress=1).images
    assert (images - person_crops.permute(0, 3, 1, 2)).abs().mean() < 20


@given(st.tuples(*[st.integers(90, 160)] * 3), st.integers(0, 99))
def test_hue_rotation_keeps_brightness_and_saturation(color, seed):
    crops = torch.tensor(color, dtype=torch.uint8).expand(8, 4, 4, 3)
    colors = apply_augmentation(crops, seed=seed, dye=1).images[:, :, 0, 0]
    assert colors.mean(1).numpy() == pytest.approx(np.mean(color), abs=1e-3)
    assert colors.std(1).numpy() == pytest.approx(np.std(color, ddof=1), abs=1e-3)
