"""Opening a model: a bundle, whose files are checked against its manifest, or a checkpoint."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cdpm.runtime.cache import Cache, compute_cache_key
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath, compute_sha256, write_atomically
from cdpm.runtime.foreign_files import describe_foreign_file
from cdpm.runtime.manifest import (
    MANIFEST_FILENAME,
    GraphSpec,
    Manifest,
    Target,
    create_damage_error,
    read_manifest,
)
from cdpm.runtime.messages import quote_path
from cdpm.runtime.plugins import load_plugin

CHECKPOINT_FILENAME = "model.safetensors"
"""The file that training writes in its output directory."""
DEFAULT = Path(__file__).with_name("default")

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelArtifact:
    """A model that can be served: a bundle, or a bare checkpoint, which has no graphs."""

    path: Path
    manifest: Manifest
    checkpoint: Path | None
    load_reference_outputs: Callable[[str | None], Arrays]
    """For a view: `images`, and the expected `vectors`, `scores`, `offsets` and `windows`."""

    def graphs(
        self, target: Target, precision: str, layout: str, view: str | None
    ) -> list[GraphSpec]:
        """Return the fused graph; or the trunk and then the parts; or an empty list."""
        return [
            graph
            for graph in self.manifest.graphs
            if graph.target in ("any", target)
            and (graph.precision, graph.layout, graph.view) == (precision, layout, view)
        ]

    def require_checkpoint(self) -> Path:
        if self.checkpoint is None:
            raise CdpmError(
                f"Bundle {quote_path(self.path)} was imported or adapted, so it has no PyTorch "
                "checkpoint. Give a model that cdpm train wrote."
            )
        return self.checkpoint

    def load_parent_mappings(self) -> Arrays:
        """Return, by a parent model's fingerprint, the (D_parent, D) map of its embeddings."""
        if self.manifest.parent_mappings is not None:
            path = self.path / self.manifest.parent_mappings
        elif not (path := get_parent_mappings_path(self.path, self.manifest.identity)).is_file():
            return {}
        mappings = _load_arrays(path)
        for matrix in mappings.values():
            is_matrix = matrix.dtype.kind == "f" and matrix.shape[1:] == (self.manifest.dim,)
            if not is_matrix or not np.isfinite(matrix).all():
                raise create_damage_error(
                    path.parent,
                    f"{path.name} is not a set of finite (N, {self.manifest.dim}) matrices",
                )
        return {parent: matrix.astype(np.float32) for parent, matrix in mappings.items()}


def get_parent_mappings_path(checkpoint_path: Path, fingerprint: str) -> Path:
    """Return the .npz file, beside a checkpoint, in which training stores its parent mappings."""
    return checkpoint_path.parent / f"parent-mappings-{fingerprint[:8]}.npz"


def resolve_model_path(model: StrPath | None) -> Path:
    """Return the bundle directory or the checkpoint file that `model` refers to."""
    if model is None or (model == "default" and not Path(model).exists()):
        return DEFAULT
    try:
        path = Path(model).expanduser()
        if model == "" or not path.exists():
            raise CdpmError(
                f"model={str(model)!r} does not exist. Give a bundle directory or a checkpoint "
                "file."
            )
        if path.name == MANIFEST_FILENAME:
            return path.parent
        if path.is_dir():
            has_checkpoint = (path / CHECKPOINT_FILENAME).exists()
            has_manifest = (path / MANIFEST_FILENAME).exists()
            return path / CHECKPOINT_FILENAME if has_checkpoint and not has_manifest else path
        description = describe_foreign_file(path)
    except TypeError as error:
        raise CdpmError(
            f"model={model!r} is not a path. Give the path of a bundle or a checkpoint."
        ) from error
    except (OSError, RuntimeError) as error:
        raise CdpmError(f"Cannot read the model {quote_path(model)}: {error}.") from error
    if description is None:
        return path
    with suppress(CdpmError):
        if path.name in read_manifest(path.parent).files:
            description = (
                f"{quote_path(path)} is one file of a bundle. Give its directory, "
                f"{quote_path(path.parent)}."
            )
    raise CdpmError(description)


def open_model(model: StrPath | None) -> ModelArtifact:
    path = resolve_model_path(model)
    if path.is_dir():
        return open_bundle(path)
    task = f"Serving the checkpoint {quote_path(path)} instead of a bundle"
    artifact: ModelArtifact = load_plugin("checkpoint-loader", task)(path)
    return artifact


def open_bundle(directory: Path) -> ModelArtifact:
    """Read a bundle's manifest, and check every file against it."""
    manifest = read_manifest(directory)
    referenced_files = {manifest.checkpoint, manifest.probes, *manifest.reference_frames}
    referenced_files |= {manifest.parent_mappings, *(g.file for g in manifest.graphs)}
    if unlisted_files := set(filter(None, referenced_files)) - manifest.files.keys():
        cause = f"{MANIFEST_FILENAME} has no checksum for {min(unlisted_files)}"
        raise create_damage_error(directory, cause)
    try:
        for name, checksum in manifest.files.items():
            if not (directory / name).is_file():
                raise create_damage_error(directory, f"{name} is missing")
            if compute_sha256(directory / name) != checksum:
                raise create_damage_error(directory, f"{name} does not match its checksum")
        if any(path.is_symlink() for path in directory.rglob("*")):
            directory = _copy_to_cache(directory, manifest)
    except OSError as error:
        raise CdpmError(f"Cannot read bundle {quote_path(directory)}: {error}.") from error
    directory = directory.absolute()
    checkpoint = directory / manifest.checkpoint if manifest.checkpoint else None
    return ModelArtifact(
        directory, manifest, checkpoint, partial(_load_reference_outputs, directory, manifest)
    )


def get_reference_key(view: str | None, name: str) -> str:
    return name if view is None else f"{name}@{view}"


def _copy_to_cache(directory: Path, manifest: Manifest) -> Path:
    """Copy the checked files of a bundle with symbolic links, as in the Hugging Face cache.

    OpenVINO and onnx refuse weights behind a link. The copy holds only the manifest and its files,
    so a graph cannot follow some other link out of the bundle either.
    """
    checksums = manifest.files | {MANIFEST_FILENAME: compute_sha256(directory / MANIFEST_FILENAME)}
    cache_directory = Cache("bundles", "").directory / compute_cache_key(checksums)
    try:
        for name, checksum in checksums.items():
            if (
                not (cache_directory / name).is_file()
                or compute_sha256(cache_directory / name) != checksum
            ):
                with write_atomically(cache_directory / name) as temporary_path:
                    shutil.copyfile(directory / name, temporary_path)
    except CdpmError as error:
        raise CdpmError(
            f"Bundle {quote_path(directory)} has symbolic links, so it is served from a copy. "
            f"{error} Set CDPM_CACHE to a writable directory."
        ) from error
    return cache_directory


def _load_arrays(path: Path, keys: list[str] | None = None) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: archive[key] for key in keys or archive.files}
    except Exception as error:  # zipfile, zlib and NumPy each have their own exceptions.
        raise create_damage_error(path.parent, f"{path.name}: {error}") from error


def _load_reference_outputs(directory: Path, manifest: Manifest, view: str | None) -> Arrays:
    names = ["images", "vectors", *(["scores", "offsets", "windows"] if manifest.selection else [])]
    keys = [get_reference_key(view, name) for name in names]
    arrays = dict(zip(names, _load_arrays(directory / manifest.probes, keys).values(), strict=True))
    image_count = max(1, len(arrays["images"]))
    shapes = {"images": (manifest.height, manifest.width, 3), "vectors": (manifest.dim,)}
    if any(arrays[name].shape != (image_count, *shape) for name, shape in shapes.items()):
        raise create_damage_error(
            directory, f"the array shapes in {manifest.probes} do not match {MANIFEST_FILENAME}"
        )
    return arrays
