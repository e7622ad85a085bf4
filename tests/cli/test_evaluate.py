import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cdpm import Embedder
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.provenance import encode_trained_crops
from cdpm.runtime.synthetic import draw_person
from tests.runtime.evaluation.helpers import draw_people
from tests.tampering import edit_manifest


@pytest.fixture(scope="module")
def viper(tmp_path_factory):
    root = tmp_path_factory.mktemp("viper")
    for shot, camera in enumerate(("cam_a", "cam_b")):
        (root / camera).mkdir()
        for person in range(40):
            draw_person(100 + person, shot, 1).image.save(root / camera / f"{person:03}_0.bmp")
    return root


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return draw_people(tmp_path_factory.mktemp("people"), range(200, 216), range(3))


def test_eval_reports_ten_splits_and_plots_their_range(bundle, viper, cli, tmp_path):
    result = cli("eval", bundle, "--data", viper, "--plot", tmp_path / "cmc.svg")
    assert (result["splits"], result["queries"]) == (list(range(1, 11)), 20)
    assert result["rank1"] == pytest.approx(np.mean(result["per_split"]["rank1"]))
    assert len(set(result["per_split"]["map"])) > 5
    assert "mean of 10" in (tmp_path / "cmc.svg").read_text()


def test_fusion_ranks_by_the_sum_of_cosines(bundle, dml_bundle, viper, cli):
    dataset, models = read_dataset(viper, 2), [Embedder(bundle), Embedder(dml_bundle)]
    query, gallery = (
        np.hstack([model.embed([sample.path for sample in samples]) for model in models])
        for samples in (dataset.query, dataset.gallery)
    )
    expected = compute_scores(query, dataset.query, gallery, dataset.gallery).map
    result = cli("eval", bundle, "--data", viper, "--split", 2, "--fuse", dml_bundle)
    assert result["map"] == pytest.approx(expected)


def test_model_is_scored_only_on_its_own_split(bundle_copy, viper, cli):
    edit_manifest(bundle_copy, lambda manifest: manifest.update(trained_on=["viper/3"]))
    assert cli("eval", bundle_copy, "--data", viper)["splits"] == [3]
    assert "--split 3" in cli("eval", bundle_copy, "--data", viper, "--split", 4, fails=True)
    edit_manifest(bundle_copy, lambda manifest: manifest.update(trained_on=["viper/all"]))
    assert "trained on 40 of these" in cli("eval", bundle_copy, "--data", viper, fails=True)


def test_trained_people_are_recognized_by_one_file_under_any_label(
    bundle_copy, people, cli, tmp_path
):
    def record_training(person_count):
        crops = encode_trained_crops(sorted(people.glob("*/0.png"))[:person_count])
        edit_manifest(bundle_copy, lambda manifest: manifest.update(trained_crops=crops))

    data_directory = Path(shutil.copytree(people, tmp_path / "data"))
    (data_directory / "200").rename(data_directory / "anna")
    record_training(4)
    assert cli("eval", bundle_copy, "--data", data_directory)["queries"] == 12 * 3
    record_training(15)
    for command in (["eval", bundle_copy], ["threshold", "--model", bundle_copy]):
        assert "trained on 15 of these people" in cli(
            *command, "--data", data_directory, fails=True
        )


def test_model_without_crop_digests_is_matched_by_data_set_name(bundle_copy, people, cli):
    fields = {"trained_on": [read_dataset(people).origin], "trained_crops": ""}
    edit_manifest(bundle_copy, lambda manifest: manifest.update(fields))
    assert "trained on 16 of these" in cli("eval", bundle_copy, "--data", people, fails=True)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_queries_copied_into_the_gallery_do_not_change_the_score(bundle, cli, tmp_path, suffix):
    draw_people(tmp_path / "query", range(200, 216), [0])
    draw_people(tmp_path / "gallery", range(200, 216), [1])
    # Two swapped crops are misses for any model, which a counted copy would turn into hits.
    first_path, second_path = (tmp_path / f"gallery/{person}/1.png" for person in (200, 201))
    first_bytes = first_path.read_bytes()
    second_path.replace(first_path)
    second_path.write_bytes(first_bytes)
    expected = cli("eval", bundle, "--data", tmp_path)
    assert expected["rank1"] < 100
    for path in tmp_path.glob("query/*/0.png"):
        Image.open(path).save(tmp_path / "gallery" / path.parent.name / f"copy{suffix}")
    assert cli("eval", bundle, "--data", tmp_path) == expected


def test_crops_without_content_are_left_out(bundle, people, cli, tmp_path):
    data_directory = Path(shutil.copytree(people, tmp_path / "data"))
    Image.new("RGB", (64, 128)).save(data_directory / "200/black.png")
    assert cli("eval", bundle, "--data", data_directory) == cli("eval", bundle, "--data", people)


def test_multiple_query_pools_the_other_crops(bundle, small_market, cli, tmp_path):
    assert "gt_bbox" in cli("eval", bundle, "--data", small_market, "--multi-query", fails=True)
    data_directory = Path(shutil.copytree(small_market, tmp_path / "data"))
    shutil.copytree(data_directory / "query", data_directory / "gt_bbox")
    expected = cli("eval", bundle, "--data", data_directory)["map"]
    for query in (data_directory / "query").iterdir():
        Image.new("RGB", (64, 128)).save(query)
    assert cli("eval", bundle, "--data", data_directory, "--multi-query")["map"] == pytest.approx(
        expected
    )


def test_rerank_scores_the_same_queries(bundle, market, people, cli):
    for data_directory in (market, people):
        baseline_result, reranked_result = (
            cli("eval", bundle, "--data", data_directory, *flag) for flag in ([], ["--rerank"])
        )
        assert (reranked_result["rerank"], reranked_result["queries"]) == (
            True,
            baseline_result["queries"],
        )
        assert 0 < abs(reranked_result["map"] - baseline_result["map"]) < 25


def test_compare_gives_each_model_its_eval_score_and_a_latency(
    bundle, dml_bundle, people, cli, tmp_path
):
    plot_path = tmp_path / "compare.svg"
    result = cli(
        "compare", bundle, dml_bundle, "--data", people, "--seconds", 0.02, "--plot", plot_path
    )
    assert [row["model"] for row in result["models"]] == [str(bundle), str(dml_bundle)]
    for row in result["models"]:
        assert row["map"] == pytest.approx(cli("eval", row["model"], "--data", people)["map"])
        assert min(row["latency_ms"], row["batch_latency_ms"]) > 0
        assert row["model"] in plot_path.read_text()


def test_compare_excludes_training_identities_for_all_models(bundle, bundle_copy, people, cli):
    crops = encode_trained_crops([people / "200/0.png"])
    edit_manifest(bundle_copy, lambda manifest: manifest.update(trained_crops=crops))
    result = cli("compare", bundle, bundle_copy, "--data", people, "--seconds", 0.01)
    assert (result["queries"], len({row["map"] for row in result["models"]})) == (15 * 3, 1)
