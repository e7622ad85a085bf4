import os
from pathlib import Path

import pytest
from filelock import FileLock

from cdpm import CdpmError
from cdpm.export.conversion import convert_bundle
from cdpm.export.writer import stage_bundle
from cdpm.runtime.bundle import open_model
from tests.export.helpers import keep_graphs, read_files


def test_bundle_is_complete_before_every_move(bundle_copy, monkeypatch):
    old_bundle = open_model(keep_graphs(bundle_copy, role="fused"))
    (bundle_copy / "notes.txt").write_text("mine")
    original_replace, graph_counts = os.replace, set()

    def check_and_move(source, target):
        if os.path.dirname(target) == str(bundle_copy):
            graph_counts.add(len(open_model(bundle_copy).manifest.graphs))
        original_replace(source, target)

    monkeypatch.setattr(os, "replace", check_and_move)
    convert_bundle(old_bundle, bundle_copy, ["fp32"])
    new_manifest = open_model(bundle_copy).manifest
    assert (graph_counts, len(new_manifest.graphs), new_manifest.identity) == (
        {4},
        1,
        old_bundle.manifest.identity,
    )
    assert read_files(bundle_copy).keys() == {*new_manifest.files, "manifest.json", "notes.txt"}


def test_lock_file_is_deleted_only_after_release(tmp_path, monkeypatch):
    original_unlink, deleted_names = Path.unlink, []

    def unlink_like_windows(path, **options):
        with FileLock(path, timeout=0):  # Raises if the writer still holds it.
            deleted_names.append(path.name)
        original_unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_like_windows)
    with pytest.raises(KeyboardInterrupt), stage_bundle(tmp_path):
        raise KeyboardInterrupt
    assert (deleted_names, read_files(tmp_path)) == ([".export.lock"], {})


def test_foreign_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(CdpmError, match="not a valid bundle manifest"), stage_bundle(tmp_path):
        pass
    assert read_files(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}
