import shutil

import pytest


@pytest.fixture(scope="session")
def shared_crops(tmp_path_factory):
    from tests.training.helpers import draw_people

    return draw_people(tmp_path_factory.mktemp("crops"), person_count=4, crop_count=6)


@pytest.fixture
def crops(shared_crops, tmp_path):
    """A directory of 24 crops, which a test may change."""
    return shutil.copytree(shared_crops, tmp_path / "crops")


@pytest.fixture
def train(cli, crops, tmp_path):
    """Runs `cdpm train` into `tmp_path / out`: by default, six steps of a very small DML."""
    from tests.training.helpers import SMALL_DML, TWO_STAGES, write_recipe

    def run_training(*arguments, out="run", data=(crops,), base="dml", fails=False, **tables):
        if base == "dml":
            tables = {"model": SMALL_DML, "stages": TWO_STAGES} | tables
        recipe = write_recipe(tmp_path / "recipe.toml", base, **tables)
        options = ["--recipe", recipe, "--out", tmp_path / out, "--device", "cpu"]
        return cli("train", *(["--data", *data] if data else []), *options, *arguments, fails=fails)

    return run_training


@pytest.fixture
def interrupt(train, monkeypatch):
    """Like `train`, but saves after each step and is interrupted before step `step_index`."""
    from cdpm.training.data.batches import BatchLoader

    def run_until_interrupt(step_index, *arguments, **options):
        get_batch = BatchLoader.get_batch

        def get_batch_or_interrupt(self, batch_index, *rest):
            if batch_index == step_index:
                raise KeyboardInterrupt
            return get_batch(self, batch_index, *rest)

        with monkeypatch.context() as patch:
            patch.setattr("cdpm.training.loop.MAX_SAVE_INTERVAL_SECONDS", 0)
            patch.setattr(BatchLoader, "get_batch", get_batch_or_interrupt)
            train(*arguments, fails=True, **options)

    return run_until_interrupt
