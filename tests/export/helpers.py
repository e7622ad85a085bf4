import os
import subprocess
import sys

import pytest

from cdpm.export.graph import load_graph
from cdpm.runtime.bundle import open_model
from tests.tampering import edit_manifest


def load_fused_graph(directory, precision="fp32", target="cpu"):
    bundle = open_model(directory)
    return load_graph(bundle, bundle.graphs(target, precision, "fused", None)[0])


def keep_graphs(directory, **fields):
    """Drop from the manifest the graphs whose `fields` differ, so that a test has fewer to run."""

    def filter_graphs(manifest):
        manifest["graphs"] = [g for g in manifest["graphs"] if fields.items() <= g.items()]

    edit_manifest(directory, filter_graphs)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def require_installed(path):
    """Skip the test if `make install` has not created `path`. In CI, that is a failure."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is not installed")


def run_without_torch(*arguments, cwd):
    """Run a command in a process where torch cannot be imported, and return what it prints."""
    code = "import sys; sys.modules['torch'] = None; from cdpm.__main__ import main; exit(main())"
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, text=True)
