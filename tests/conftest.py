import json
import os
import re
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from cdpm import Embedder, Gallery
from cdpm.__main__ import main
from cdpm.runtime.synthetic import draw_person
from tests.runtime.gallery.helpers import create_fake_embedder

# The hosts that the tests drive must not look for the network either.
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
OPTIONAL_MODULES = (
    "torch", "torchvision", "safetensors", "sklearn", "psutil", "huggingface_hub", "onnx",
    "onnx_ir", "onnxscript", "onnxruntime", "av", "trackers", "supervision", "cv2", "jinja2",
    "scipy", "pillow_heif",
)  # fmt: skip
"""What the extras install, and a plain install lacks."""
MISSING_PACKAGE_PATTERN = re.compile(
    r"^E .*No module named '(?!cdpm|tests)|^(E |cdpm ).*pip install", re.MULTILINE
)
TINY = """
base = "edge"
pretrained = ""
[model]
backbone = "resnet10"
height = 96
width = 32
part_dim = 32
head_dim = 32
[sampling]
batch = 16
[[stages]]
epochs = 8
optimizer = "adamw"
schedule = "one-cycle"
lr = 2e-3
"""


def pytest_addoption(parser):
    parser.addoption(
        "--plain-install", action="store_true", help="skip each test that needs an optional package"
    )


def _skip_if_package_is_missing(node, report):
    is_candidate = report.failed and node.config.getoption("--plain-install")
    if is_candidate and MISSING_PACKAGE_PATTERN.search(
        f"{report.longreprtext}\n{report.capstderr}"
    ):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, "needs an extra")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_package_is_missing(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_package_is_missing(item, (yield))


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Builds a directory once for all workers. `CDPM_TEST_FIXTURES` keeps it between runs."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    root = Path(os.environ.get("CDPM_TEST_FIXTURES", root))

    def make(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return make


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CDPM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["YOLO_CONFIG_DIR"] = str(tmp_path_factory.mktemp("yolo"))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CDPM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def draw_market(directory, person_count, shot_count, loose=0.0):
    """Write a data set in Market-1501's layout: `person_count` to train on, and as many to test."""
    for person in range(1, 2 * person_count + 1):
        for shot in range(shot_count):
            test_split = "query" if shot == 0 else "bounding_box_test"
            split = "bounding_box_train" if person <= person_count else test_split
            (directory / split).mkdir(parents=True, exist_ok=True)
            filename = f"{person:04}_c{shot % 3 + 1}s1_{shot:06}_00.jpg"
            draw_person(person, shot, loose).image.save(directory / split / filename, quality=92)
    return directory


@pytest.fixture(scope="session")
def market(build_once):
    return build_once("market", lambda directory: draw_market(directory, 24, 8, loose=0.2))


@pytest.fixture(scope="session")
def small_market(tmp_path_factory):
    return draw_market(tmp_path_factory.mktemp("small_market"), person_count=4, shot_count=6)


def _train_and_export(directory, market, recipe):
    pytest.importorskip("torch")
    directory.mkdir()
    (directory / "recipe.toml").write_text(recipe)
    train = ["train", "--data", market, "--recipe", directory / "recipe.toml", "--out", directory]
    export = ["export", directory / "model.safetensors", "--out", directory / "bundle"]
    for argv in (train, export):
        assert main(list(map(str, argv))) == 0


@pytest.fixture(scope="session")
def bundle(build_once, market):
    """A tiny CDPM, really trained on drawn figures. Its checkpoint lies beside it."""
    return build_once("tiny", lambda path: _train_and_export(path, market, TINY)) / "bundle"


@pytest.fixture(scope="session")
def dml_bundle(build_once, market):
    recipe = """
    base = "dml"
    model = { height = 64, width = 24, channels = 16, dim = 48 }
    sampling = { batch = 32 }
    stages = [{ epochs = 10, optimizer = "adamw", schedule = "one-cycle", lr = 1e-3 }]
    """
    return build_once("dml", lambda path: _train_and_export(path, market, recipe)) / "bundle"


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return Path(shutil.copytree(bundle, tmp_path / "copy"))


@pytest.fixture(scope="session")
def embedder(bundle):
    return Embedder(bundle, precision="fp32")


@pytest.fixture(scope="session")
def figures():
    """Five shots each of eight people, as PIL images."""
    return [draw_person(500 + i // 5, i, loose=0.5).image for i in range(40)]


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "people.db", create_fake_embedder()) as gallery:
        yield gallery


@pytest.fixture
def cli(capsys):
    """Runs a command with --json. Returns its result; or with `fails=True`, its last error line."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            status = main([*map(str, arguments), "--json"])
        except SystemExit as error:
            status = error.code
        stdout, stderr = capsys.readouterr()
        assert bool(status) == fails, stderr
        return stderr.splitlines()[-1] if fails else json.loads(stdout)

    return run
