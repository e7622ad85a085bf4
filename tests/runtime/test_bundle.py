"""Missing, damaged and untrusted bundles and checkpoints."""

import json
import pickle
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cdpm import CdpmError, Embedder
from cdpm.runtime.bundle import DEFAULT, open_model
from cdpm.training.models.checkpoint import load_checkpoint
from tests.tampering import edit_graph, edit_manifest


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "emptied": lambda path: path.write_bytes(b""),
    "one byte": flip_byte,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "pattern", ["manifest.json", "weights-*", "model-*", "probes-*", "part2-fp16-*"]
)
def test_error_names_damaged_bundle_file(bundle_copy, pattern, corruption):
    (path,) = bundle_copy.glob(pattern)
    CORRUPTIONS[corruption](path)
    with pytest.raises(CdpmError, match=path.name) as error_info:
        Embedder(bundle_copy)
    assert str(bundle_copy) in str(error_info.value)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_error_names_damaged_checkpoint(bundle, tmp_path, corruption):
    path = tmp_path / "mine.safetensors"
    shutil.copy(open_model(bundle).checkpoint, path)
    CORRUPTIONS[corruption](path)
    with pytest.raises(CdpmError, match=r"mine\.safetensors"):
        Embedder(path)


def test_newer_formats_ask_for_an_upgrade(bundle_copy, tmp_path):
    checkpoint = open_model(bundle_copy).checkpoint
    with safe_open(checkpoint, "pt") as file:
        header = json.loads(file.metadata()["cdpm"]) | {"version": 2}
    save_file(load_file(checkpoint), tmp_path / "new.safetensors", {"cdpm": json.dumps(header)})
    edit_manifest(bundle_copy, lambda manifest: manifest.update(version=2))
    for model in (tmp_path / "new.safetensors", bundle_copy):
        with pytest.raises(CdpmError, match=r"version 2.*Upgrade"):
            Embedder(model)


def test_pickle_is_never_loaded(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CdpmError, match="no safetensors"):
        load_checkpoint(tmp_path / "model.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_graph_cannot_read_weights_outside_its_bundle(bundle_copy, backend, route):
    """The file outside holds the right weights, so reading it would succeed."""
    (weights,) = bundle_copy.glob("weights-*")
    outside_path = shutil.copy(weights, bundle_copy.parent / "outside.bin")
    if route == "link":
        (bundle_copy / "link.bin").symlink_to(outside_path)
    location = {"parent": "../outside.bin", "absolute": str(outside_path), "link": "link.bin"}[
        route
    ]

    def redirect_weights(proto, _):
        for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
            entry.value = location if entry.value == weights.name else entry.value

    edit_graph(bundle_copy, "fused-int8-cpu-*", redirect_weights)
    with pytest.raises(CdpmError):
        Embedder(bundle_copy, backend=backend, precision="int8", layout="fused")


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(probes="../probes.npz"),
        lambda manifest: manifest["files"].update({"/etc/hostname": "0"}),
        lambda manifest: manifest["graphs"][0].update(file="../other.onnx"),
        lambda manifest: manifest.update(height=10**9),
        lambda manifest: manifest.update(height=48),
        lambda manifest: manifest["selection"].update(window=0),
        lambda manifest: manifest["selection"].update(rows=10**9),
        lambda manifest: manifest.update(selection=None),
        lambda manifest: manifest["segments"][0].update(windows=[99]),
    ],
)
def test_inconsistent_manifest_is_refused(bundle_copy, change):
    edit_manifest(bundle_copy, change)
    with pytest.raises(CdpmError, match=bundle_copy.name):
        Embedder(bundle_copy, precision="int8", layout="fused")


def test_damaged_cache_entry_is_recompiled(bundle, fresh_cache, figures):
    expected = Embedder(bundle, device="cpu").embed(figures[:1])
    blobs = list(fresh_cache.rglob("*.blob"))
    assert blobs
    for blob in blobs:
        flip_byte(blob)
    reopened_embedder = Embedder(bundle, device="cpu")
    assert reopened_embedder.precision == "int8"
    assert (reopened_embedder.embed(figures[:1]) == expected).all()


def test_bundle_in_hugging_face_cache_gives_same_embeddings(bundle, embedder, figures, tmp_path):
    snapshot = tmp_path / "snapshots/0123"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(bundle, tmp_path / "blobs")
    (blobs / "README.md").write_text("A model card.")
    for index, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(index))
        (snapshot / path.name).symlink_to(f"../../blobs/{index}")
    linked_embedder = Embedder(snapshot, precision="fp32")
    assert linked_embedder.backend == embedder.backend
    assert (linked_embedder.embed(figures[:1]) == embedder.embed(figures[:1])).all()
    (cached_weights,) = open_model(snapshot).path.glob("weights-*")
    assert open_model(cached_weights.parent).manifest == open_model(bundle).manifest
    flip_byte(cached_weights)
    open_model(snapshot)
    assert cached_weights.read_bytes() == (bundle / cached_weights.name).read_bytes()


@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        ("osnet.ONNX", b"", "ONNX model.*cdpm import"),
        ("download", b"\x08\x06\x12\x07pytorch", "ONNX model.*cdpm import"),
        ("door.mp4", b"", "a video.*cdpm track"),
        ("door.dav", b"\0\0\0\x20ftypisom", "a video"),
        ("door", b"RIFF\n\0\0\0AVI LIST", "a video"),
        ("person.jpg", b"\xff\xd8\xff", "an image"),
        ("people.db", b"SQLite format 3\0", "a gallery"),
        ("osnet.pth.tar", b"PK\x03\x04", "PyTorch.*cdpm import"),
        ("reid.xml", b"<?xml", "OpenVINO"),
        ("notes.txt", b"text", "no safetensors checkpoint"),
    ],
)
def test_foreign_file_is_identified_and_not_called_damaged(tmp_path, filename, content, expected):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(CdpmError, match=expected) as error_info:
        open_model(tmp_path / filename)
    assert "damaged" not in str(error_info.value)


def test_graph_of_bundle_points_to_its_directory():
    with pytest.raises(CdpmError, match="one file of a bundle"):
        open_model(next(DEFAULT.glob("*.onnx")))
