"""The wheel, the default model in it, what a plain install may import, and the docs' links."""

import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from cdpm import Embedder
from cdpm.runtime.synthetic import draw_person
from tests.conftest import OPTIONAL_MODULES, ROOT

SOURCE_DIRECTORIES = ("runtime", "training", "export", "benchmarks", "src/cdpm/cli")
PLAIN_INSTALL_PRELUDE = f"""
import sys
sys.path.insert(0, sys.argv[1])
sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
network_events = []
sys.addaudithook(
    lambda event, _: event.startswith(("socket.", "urllib.")) and network_events.append(event)
)
import cdpm
from cdpm.__main__ import find_modules, main
assert cdpm.__file__.startswith(sys.argv[1])
exec(sys.argv[2])
assert not network_events, network_events
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns(
        ".*", "*.egg-info", "build", "bundle", "demo", "runs", "node_modules", "tests"
    )
    shutil.copytree(ROOT, directory / "source", symlinks=True, ignore=ignore)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory]
    subprocess.run(command, cwd=directory / "source", check=True, capture_output=True)
    (path,) = directory.glob("*.whl")
    zipfile.ZipFile(path).extractall(directory / "site")
    return path


@pytest.fixture
def run_in_plain_install(wheel, tmp_path):
    """Runs a script against the wheel, with no optional package, and fails on any network use."""

    def run(script):
        command = [sys.executable, "-c", PLAIN_INSTALL_PRELUDE, wheel.parent / "site", script]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run


def test_wheel_holds_every_source_file_and_no_bytecode_in_under_60_mb(wheel):
    expected = {
        f"cdpm/{path.relative_to(ROOT).as_posix().removeprefix('src/cdpm/')}"
        for directory in SOURCE_DIRECTORIES
        for path in (ROOT / directory).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    } | {"cdpm/__init__.py", "cdpm/__main__.py", "cdpm/py.typed"}
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected
    assert wheel.stat().st_size < 60e6


def test_readme_example_runs_in_a_plain_install(run_in_plain_install, figures, tmp_path):
    for name, index in (("anna.jpg", 0), ("visitor.jpg", 3), ("bo.jpg", 9)):
        figures[index].save(tmp_path / name)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "label='anna'" in run_in_plain_install(example).stdout


def test_every_command_answers_help_in_a_plain_install(run_in_plain_install):
    result = run_in_plain_install("""
import contextlib, io
commands = [[name] for name in find_modules("commands")]
for argv in commands + [["measure", name] for name in find_modules("measurements")]:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*argv, "--help"])
    print(*argv, "--json" in output.getvalue())
""")
    lines = result.stdout.splitlines()
    assert "train True" in lines
    assert [line for line in lines if not line.endswith("True")] == []


def test_plain_install_times_a_bundle_and_names_the_extra_for_training(
    run_in_plain_install, small_market
):
    result = run_in_plain_install(f"""
assert main("bench default --precision int8 --layout fused --batch 1 --seconds 0.01".split()) == 0
assert main(["train", "--data", {str(small_market)!r}, "--out", "model"]) == 1
""")
    assert re.search(r"openvino, int8, fused, cpu *\| - *(\| [\d.]+ *){4}\|", result.stdout)
    assert "pip install '.[train]'" in result.stderr


def test_default_model_matches_figures_and_locates_their_parts():
    embedder = Embedder(device="cpu")
    assert (embedder.backend, embedder.precision, embedder.dim) == ("openvino", "int8", 768)
    assert "research only" in embedder.terms
    figures = [draw_person(index // 2, index, loose=1) for index in range(40)]
    images = [figure.image for figure in figures]
    embeddings = embedder.embed(images)
    assert ((embeddings[::2] @ embeddings[1::2].T).argmax(1) == np.arange(20)).mean() > 0.8
    tops, bottoms = np.array([figure.boundaries for figure in figures]).T[..., None]
    stripe_centres = (np.arange(6) + 0.5) / 6
    expected = tops + (bottoms - tops) * stripe_centres
    actual = embedder.locate_parts(images).mean(2)
    assert np.abs(actual - expected).mean() < 0.5 * np.abs(stripe_centres - expected).mean()


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def read_anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_docs_reach_a_file_and_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]
    link_count, broken_links = 0, []
    for page in pages:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", read_prose(page)):
            link_count += 1
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in read_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert link_count > 20
    assert broken_links == []
