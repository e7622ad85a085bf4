import shutil

import pytest

from cdpm import Embedder, Gallery
from cdpm.runtime.synthetic import draw_person
from tests.runtime.evaluation.helpers import draw_people


def test_saved_threshold_counts_labeled_people_not_entries_or_visitors(
    bundle, market, cli, tmp_path
):
    embedder, path = Embedder(bundle), tmp_path / "people.db"
    enrolled_embeddings, queries = (
        embedder.embed([draw_person(700 + person, shot).image for person in range(5)])
        for shot in (0, 1)
    )
    with Gallery(path, embedder) as gallery:
        gallery.add(enrolled_embeddings, list("abcde"))
        gallery.add_person(-enrolled_embeddings[0])
        options = ["--model", bundle, "--gallery", path, "--plot", tmp_path / "scores.svg"]
        result = cli("threshold", "--data", market, "--fmr", "5%", *options)
        # Half of the data set's people trained the model.
        assert (result["gallery_size"], result["people"], result["crops"]) == (5, 24, 24 * 8)
        labels = gallery.identify(queries)
        assert any(labels)
        gallery.add(
            enrolled_embeddings.repeat(50, axis=0), [name for name in "abcde" for _ in range(50)]
        )
        assert gallery.threshold == pytest.approx(result["threshold"])
        assert gallery.identify(queries) == labels
        assert gallery.calibration.conditions.keys() == {"grayscale", "night"}
    thresholds = [row["threshold"] for row in result["by_size"]]
    assert thresholds == sorted(set(thresholds))
    assert f"{result['threshold']:.3f}" in (tmp_path / "scores.svg").read_text()


def test_threshold_that_misses_most_matches_is_not_saved(bundle, cli, tmp_path):
    # Each directory has two different people, so true matches score like impostors.
    for person in range(24):
        directory = tmp_path / "crops" / str(person // 2)
        directory.mkdir(parents=True, exist_ok=True)
        draw_person(300 + person, 0).image.save(directory / f"{person}.png")
    options = ["--model", bundle, "--gallery", tmp_path / "people.db"]
    assert "misses over 90%" in cli("threshold", "--data", tmp_path / "crops", *options, fails=True)
    assert not (tmp_path / "people.db").exists()


def test_too_few_people_or_only_copies_are_refused(bundle, cli, tmp_path):
    draw_people(tmp_path, range(300, 303), [0, 1])
    assert "3 people" in cli("threshold", "--data", tmp_path, "--model", bundle, fails=True)
    for path in list(draw_people(tmp_path, range(303, 312), [0]).glob("*/0.png")):
        shutil.copy(path, path.with_name("copy.png"))
    message = cli("threshold", "--data", tmp_path, "--model", bundle, fails=True)
    assert "12 people, 3 of them with several different crops" in message
