from types import SimpleNamespace

import pytest

from cdpm import CdpmError
from cdpm.runtime.evaluation.crop_listing import list_crops
from cdpm.runtime.evaluation.datasets import NoLabelsError, read_dataset
from cdpm.runtime.evaluation.leakage import find_trained_people
from tests.runtime.evaluation.helpers import create_empty_files, get_labels, get_people


def test_market_with_junk_distractors_and_odd_names(tmp_path):
    root = create_empty_files(
        tmp_path / "2024_c3" / "Market-1501-v15.09.15",
        "bounding_box_train/10002_c12s1_000451_03.jpg",
        "bounding_box_train/Thumbs.db",
        "bounding_box_train/._0009_c1s1_000451_03.jpg",
        "bounding_box_train/overview.png",
        "Query/1488_c1s6_023021_00.jpg.jpg",
        "bounding_box_test/-1_c1s1_000401_03.jpg",
        "bounding_box_test/0000_c1s1_000151_01.jpg",
        "bounding_box_test/1488_C2S6_023021_00.JPG",
    )
    dataset = read_dataset(root)
    assert dataset == read_dataset(root.parent) == read_dataset(tmp_path)
    assert (dataset.name, "research only" in dataset.terms) == ("market1501", True)
    assert get_labels(dataset.train) == [("10002", "12")]
    assert get_labels(dataset.query) == [("1488", "1")]
    assert get_labels(dataset.gallery) == [("0000_c1s1_000151_01.jpg", "1"), ("1488", "2")]
    assert get_people(list_crops(root).samples) == {"10002", "1488"}


def test_duke_and_both_variants_of_cuhk03(tmp_path):
    duke = create_empty_files(tmp_path / "d", "bounding_box_train/0005_c2_f0046985.jpg")
    assert read_dataset(duke).name == "dukemtmc"
    filenames = (
        f"{variant}/bounding_box_train/0001_c1_1.png" for variant in ("detected", "labeled")
    )
    root = create_empty_files(tmp_path / "c", *filenames)
    assert read_dataset(root / "labeled").name == "cuhk03-labeled"
    with pytest.raises(CdpmError, match=r"detected and .*labeled"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("directory", "is_cuhk03"),
    [("shop", False), ("shop/labeled", False), ("CUHK03-np/labeled", True), ("cuhk03", True)],
)
def test_own_data_in_market_layout_is_distinct_from_the_public_set(tmp_path, directory, is_cuhk03):
    filenames = "bounding_box_train/0001_c1_1.png", "query/0002_c1_1.png"
    dataset = read_dataset(create_empty_files(tmp_path / directory, *filenames))
    assert dataset.name.startswith("cuhk03-" if is_cuhk03 else "own-")
    assert ("CUHK03" in dataset.terms) == dataset.is_public == is_cuhk03
    embedder = SimpleNamespace(trained_on=["cuhk03"], trained_crops="")
    assert find_trained_people(embedder, dataset) == ({"1", "2"} if is_cuhk03 else set())
    embedder.trained_on = [f"cuhk03-{(tmp_path / directory).name}"]  # As release 0.5.0 recorded it.
    assert find_trained_people(embedder, dataset) == {"1"}


@pytest.mark.parametrize("directory", ["{}", "mask_{}_v2"])
def test_msmt17_numbers_training_and_test_people_from_zero(tmp_path, directory):
    filenames = [f"{p:04}/{p:04}_00{c}_0{c}_0303morning_0015_0.jpg" for p in (0, 1) for c in (1, 2)]
    for role in ("train", "test"):
        create_empty_files(tmp_path / "MSMT17_V1" / directory.format(role), *filenames)
    (tmp_path / "MSMT17_V1/list_query.txt").write_text(f"{filenames[0]} 0\n{filenames[2]} 1\n")
    dataset = read_dataset(tmp_path)
    assert (dataset.name, get_people(dataset.train)) == ("msmt17", {"train-0", "train-1"})
    assert get_labels(dataset.query) == [("0", "1"), ("1", "1")]
    assert get_labels(dataset.gallery) == [("0", "2"), ("1", "2")]


def test_msmt17_in_market_layout_keeps_person_zero(tmp_path):
    for directory in ("bounding_box_train", "query", "bounding_box_test"):
        create_empty_files(tmp_path / directory, "0000_c1_0000.jpg", "0001_c2_0000.jpg")
    dataset = read_dataset(tmp_path)
    assert (dataset.name, get_people(dataset.gallery)) == ("msmt17", {"0", "1"})
    assert not get_people(dataset.train) & get_people(dataset.query)
    assert get_people(read_dataset(tmp_path / "query").train) == {"0", "1"}


def test_viper_splits_are_seeded_halves(tmp_path):
    cameras = (("a", 45), ("b", 90))
    filenames = (f"cam_{c}/{i:03}_{angle}.bmp" for c, angle in cameras for i in range(0, 1264, 2))
    create_empty_files(tmp_path, *filenames)
    first_split, second_split = read_dataset(tmp_path, 1), read_dataset(tmp_path, 2)
    assert (len(first_split.train), len(first_split.query), len(first_split.gallery)) == (
        632,
        316,
        316,
    )
    assert (
        get_people(first_split.query)
        == get_people(first_split.gallery)
        != get_people(second_split.query)
    )
    assert not get_people(first_split.train) & get_people(first_split.query)
    assert first_split == read_dataset(tmp_path, 1)
    assert len(read_dataset(tmp_path, "all").train) == 1264


def test_prid_has_100_queries_and_a_gallery_of_649(tmp_path):
    person_counts = {"a": 385, "b": 749}
    filenames = (
        f"single_shot/cam_{c}/person_{i + 1:04}.png" for c in "ab" for i in range(person_counts[c])
    )
    dataset = read_dataset(create_empty_files(tmp_path, *filenames), 3)
    assert len(get_people(dataset.train)) == len(dataset.query) == 100
    assert len(dataset.gallery) == 649
    assert max(map(int, get_people(dataset.train + dataset.query))) <= 200


def test_cuhk01_and_ilids(tmp_path):
    filenames = (f"campus/{person:04}{shot:03}.png" for person in (1, 2) for shot in (1, 2, 3, 4))
    campus = read_dataset(create_empty_files(tmp_path / "x", *filenames))
    assert (campus.name, [s.camera for s in campus.train]) == ("cuhk01", ["a", "a", "b", "b"])
    filenames = (f"Persons/{p:04}{shot:03}.jpg" for p in (1, 2, 3, 4) for shot in range(1, p + 2))
    ilids = read_dataset(create_empty_files(tmp_path / "y", *filenames))
    assert (ilids.name, len(ilids.gallery), len(get_people(ilids.train))) == ("ilids", 2, 2)
    assert get_people(ilids.query) == get_people(ilids.gallery)


def test_person_camera_and_split_directories(tmp_path):
    filenames = ("anna/door/1.JPG", "bo/2.png", "bo/notes.txt", "cover.jpg", "__MACOSX/bo/x.png")
    root = create_empty_files(tmp_path / "own", *filenames)
    (root / "bo" / "loop").symlink_to(root)
    assert get_labels(read_dataset(root).train) == [("anna", "door"), ("bo", "")]
    dataset = read_dataset(create_empty_files(tmp_path / "x", "Train/anna/1.jpg", "val/bo/1.jpg"))
    assert (get_people(dataset.train), get_people(dataset.query)) == ({"anna"}, {"bo"})


def test_data_set_looks_through_any_wrapper_directory(tmp_path):
    create_empty_files(tmp_path, "march/anna/1.jpg", "march/bo/1.jpg")
    assert get_people(read_dataset(tmp_path).train) == {"anna", "bo"}


@pytest.mark.parametrize(
    "filenames",
    [["1.jpg", "2.jpg"], ["images/a.jpg", "images/b.jpg"], ["0000001.jpg", "0001002.jpg"]],
)
def test_unlabelled_images_raise_no_labels_error(tmp_path, filenames):
    with pytest.raises(NoLabelsError):
        read_dataset(create_empty_files(tmp_path, *filenames))


@pytest.mark.parametrize(
    ("filenames", "cause"),
    [
        (["anna/1.jpg", "bo/1.jpg", "test/x/1.jpg"], "beside test"),
        (["0001_c1s1_1.jpg", "0002_c1s1_1.jpg", "misc/1.jpg"], "Keep one kind"),
        (["anna/door/1.jpg", "anna/yard/1.jpg"], "only one person, 'anna'"),
    ],
)
def test_ambiguous_data_set_names_the_cause(tmp_path, filenames, cause):
    with pytest.raises(CdpmError, match=cause):
        read_dataset(create_empty_files(tmp_path, *filenames))


@pytest.mark.parametrize("name", ["missing", "."])
def test_missing_or_empty_directory_is_named(tmp_path, name):
    with pytest.raises(CdpmError, match=tmp_path.name):
        read_dataset(tmp_path / name)
