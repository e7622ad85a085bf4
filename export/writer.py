"""Writing a bundle's files, so that graphs share weights and a failure keeps the old bundle.

Every file's name holds its checksum, and the manifest is replaced last, atomically. So at any
moment the directory holds either the old bundle or the new one, complete.
"""

import hashlib
import io
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnx_ir as ir
from filelock import FileLock

from cdpm.export.graph import add_cast, add_constant, clean_up, clear_inferred_types, get_array
from cdpm.runtime.bundle import Arrays
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.manifest import MANIFEST_FILENAME, Manifest, read_manifest
from cdpm.runtime.messages import quote_path

MAX_INLINE_BYTES = 1024
"""Smaller tensors stay in the graph, where shape inference can read them."""
_PENDING_LOCATION = "weights"
"""The weights file's name depends on its checksum, which is known only after the last graph."""


class BundleWriter:
    """Float kernels are read straight from the checkpoint. All else goes into one weights file."""

    def __init__(self, directory: Path, checkpoint: bytes | None) -> None:
        self.directory = directory
        self.checksums: dict[str, str] = {}
        self._checkpoint, self._weights = checkpoint or b"", bytearray()
        self.checkpoint_filename = (
            self.add_file("model", ".safetensors", checkpoint) if checkpoint else None
        )

    def add_file(self, stem: str, suffix: str, content: bytes | bytearray) -> str:
        """Write `content`, and return the file's name."""
        checksum = hashlib.sha256(content).hexdigest()
        filename = f"{stem}-{checksum[:8]}{suffix}"
        write_file(self.directory / filename, content)
        self.checksums[filename] = checksum
        return filename

    def add_arrays(self, stem: str, arrays: Arrays) -> str:
        archive = io.BytesIO()
        np.savez_compressed(archive, **arrays)  # type: ignore[arg-type]
        return self.add_file(stem, ".npz", archive.getvalue())

    def add_graphs(self, models: Iterable[tuple[str, ir.Model]]) -> list[str]:
        """Write each graph under its stem, and then their weights. Return the graphs' names."""
        protos = [(stem, self._serialize_graph(model)) for stem, model in models]
        weights_filename = self.add_file("weights", ".bin", self._weights) if self._weights else ""
        for _, proto in protos:
            for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
                if entry.value == _PENDING_LOCATION:
                    entry.value = weights_filename
        return [self.add_file(stem, ".onnx", proto.SerializeToString()) for stem, proto in protos]

    def write_manifest(self, manifest: Manifest) -> None:
        manifest = msgspec.structs.replace(manifest, files=self.checksums)
        text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        write_file(self.directory / MANIFEST_FILENAME, text + b"\n")

    def _serialize_graph(self, model: ir.Model) -> onnx.ModelProto:
        model = store_kernels_as_fp16(model)
        for name, value in model.graph.initializers.items():
            if (array := get_array(value)).nbytes > MAX_INLINE_BYTES:
                location, offset = self._store_array(array)
                dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
                value.const_value = ir.ExternalTensor(
                    location, offset, array.nbytes, dtype, shape=shape, name=name
                )
        proto = ir.to_proto(model)
        del proto.graph.value_info[:]
        return proto

    def _store_array(self, array: np.ndarray) -> tuple[str, int]:
        """Return a file and an offset that hold `array`, appending it to the weights if none do."""
        content = array.tobytes()
        if self.checkpoint_filename and array.dtype == np.float16 and array.ndim > 1:
            offset = _find_bytes(self._checkpoint, content, array.itemsize)
            if offset >= 0:
                return self.checkpoint_filename, offset
        if (offset := _find_bytes(self._weights, content, array.itemsize)) < 0:
            self._weights += bytes(-len(self._weights) % 64)
            offset = len(self._weights)
            self._weights += content
        return _PENDING_LOCATION, offset


def store_kernels_as_fp16(model: ir.Model) -> ir.Model:
    """Return a copy that stores as FP16, behind a Cast, each kernel that is exact in FP16."""
    model = model.clone()
    graph = model.graph
    for name, value in list(graph.initializers.items()):
        kernel = get_array(value)
        if kernel.dtype == np.float32 and kernel.ndim > 1 and kernel.nbytes > MAX_INLINE_BYTES:
            with np.errstate(over="ignore"):
                fp16_kernel = kernel.astype(np.float16)
            if (fp16_kernel == kernel).all():
                stored_kernel = add_constant(graph, fp16_kernel, f"{name}/stored")
                value.replace_all_uses_with(add_cast(graph, stored_kernel, ir.DataType.FLOAT, name))
    clear_inferred_types(model)
    return clean_up(model)


def _find_bytes(blob: bytes | bytearray, content: bytes, alignment: int) -> int:
    """Return the offset of `content` in `blob`, or -1. A part's kernel is a fused one's slice."""
    offset = blob.find(content[:256])
    if offset >= 0 and not blob.startswith(content, offset):
        offset = blob.find(content, offset)
    return -1 if offset % alignment else offset


def write_file(path: Path, content: bytes | bytearray) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def stage_bundle(directory: Path) -> Iterator[Path]:
    """Yield a staging directory. If the block succeeds, its bundle replaces that of `directory`.

    Of the files that were in `directory`, only the old bundle's are removed.
    """
    staging_directory, lock_path = directory / ".export", directory / ".export.lock"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # After the release: Windows refuses to delete a file that is open.
            stack.callback(_remove_lock_file, lock_path)
            stack.enter_context(FileLock(lock_path))
            stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
            old_filenames = list_bundle_files(directory)
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            yield staging_directory
            new_filenames = list_bundle_files(staging_directory)
            for name in (*new_filenames, MANIFEST_FILENAME):
                (staging_directory / name).replace(directory / name)
            for name in old_filenames - new_filenames:
                (directory / name).unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise CdpmError(f"Cannot write a bundle to {quote_path(directory)}: {reason}.") from error


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):  # On Windows, a waiting export may have it open.
        path.unlink()


def list_bundle_files(directory: Path) -> set[str]:
    """Return the files of the bundle in `directory`, if any. Refuse another program's manifest."""
    path = directory / MANIFEST_FILENAME
    try:
        return set(read_manifest(directory).files) if path.exists() else set()
    except CdpmError as error:
        raise CdpmError(
            f"{quote_path(path)} already exists, and is not a valid bundle manifest. Delete it, "
            "or choose another --out."
        ) from error
