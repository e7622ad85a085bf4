"""Editing a bundle and updating its checksums, so that only its outputs reveal the change."""

import json

import numpy as np

from cdpm.runtime.files import compute_sha256


def edit_manifest(directory, edit=lambda manifest: None):
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["files"] = {name: compute_sha256(directory / name) for name in manifest["files"]}
    edit(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def edit_graph(directory, pattern, edit):
    import onnx

    for path in directory.glob(pattern):
        proto = onnx.load(path, load_external_data=False)
        edit(proto, path)
        path.write_bytes(proto.SerializeToString())
    edit_manifest(directory)


def shuffle_kernel(directory, pattern, kernel_index=-1):
    """Give the graphs that match `pattern` a shuffled copy of one large kernel."""
    from onnx import numpy_helper

    def shuffle_tensor(proto, path):
        kernels = [t for t in proto.graph.initializer if len(t.dims) == 4 and t.external_data]
        tensor = kernels[kernel_index]
        values = numpy_helper.to_array(tensor, str(directory))
        shuffled_values = np.random.default_rng(0).permutation(values.ravel()).reshape(values.shape)
        tensor.CopyFrom(numpy_helper.from_array(shuffled_values, tensor.name))

    edit_graph(directory, pattern, shuffle_tensor)
