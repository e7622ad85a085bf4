"""The trained re-identification models that the benchmarks compare with, read from given files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.images import read_crop

PEER_INPUT_SIZE = (256, 128)
_OSNET_FILENAME = re.compile(r"osnet_x(\d)_(\d+).*\.onnx")
_INTEL_FILENAME = re.compile(r"person-reidentification-retail-(\d{4})\.xml")
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


@dataclass(frozen=True)
class Peer:
    name: str
    """For example "OSNet x0.25" or "Intel 0287"."""
    path: Path
    """The floating-point model: ONNX for OSNet, OpenVINO IR for Intel's."""
    int8_path: Path | None = None
    """The publisher's own INT8 model, if one was given."""

    def preprocess(self, crops: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Convert (N, 256, 128, 3) RGB crops to the model's (N, 3, 256, 128) input.

        OSNet takes RGB with ImageNet's normalisation. Intel's models take BGR from 0 to 255.
        """
        is_osnet = self.path.suffix == ".onnx"
        values = (crops / 255 - _IMAGENET_MEAN) / _IMAGENET_STD if is_osnet else crops[..., ::-1]
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)

    def embed(self, image_paths: Sequence[StrPath]) -> NDArray[np.float32]:
        """Return (N, D) unit embeddings of the crops, computed in FP32 on OpenVINO."""
        model = compile_on_cpu(self.path, (1, 3, *PEER_INPUT_SIZE), PERFORMANCE_HINT="THROUGHPUT")
        embeddings = np.empty((len(image_paths), np.prod(model.output(0).shape)), np.float32)
        # Not an AsyncInferQueue: its Python callback needs the GIL on OpenVINO's own threads.
        request_count = model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        requests = [model.create_infer_request() for _ in range(request_count)]
        for batch in batched(enumerate(image_paths), request_count):
            for request, (_, path) in zip(requests, batch, strict=False):
                request.start_async(self.preprocess(read_crop(path, PEER_INPUT_SIZE)[None]))
            for request, (index, _) in zip(requests, batch, strict=False):
                request.wait()
                embeddings[index] = request.get_output_tensor(0).data.ravel()
        return l2_normalize(embeddings)


def compile_on_cpu(path: Path, input_shape: Sequence[int], **settings: object) -> Any:
    """Compile a model for one static `input_shape`, in FP32 unless `settings` say otherwise."""
    core = ov.Core()
    try:
        model = core.read_model(path)
        model.reshape(list(input_shape))
        return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **settings})
    except RuntimeError as error:
        raise CdpmError(
            f"OpenVINO cannot compile {quote_path(path)} for the input shape {tuple(input_shape)}. "
            f"Download the file again, with its .bin if it is an .xml. {error}"
        ) from error


def find_peers(paths: Iterable[StrPath]) -> list[Peer]:
    """Return the peers among `paths`, which are files or directories to search, sorted by name.

    A peer is recognised by its published file name. Open Model Zoo keeps each precision in a
    directory of that name; `FP32` is preferred to `FP16`, and `FP16-INT8` gives `int8_path`.
    """
    float_paths: dict[str, Path] = {}
    int8_paths: dict[str, Path] = {}
    for root in map(Path, paths):
        files = [root] if root.is_file() else sorted(root.rglob("*"))
        named_files = [(name, file) for file in files if (name := _parse_peer_name(file.name))]
        if not named_files:
            raise CdpmError(
                f"--peers {quote_path(root)} holds no peer. Give files named like "
                "osnet_x0_25_msmt17.onnx or person-reidentification-retail-0287.xml, "
                "or a directory that contains them."
            )
        for name, file in named_files:
            (int8_paths if "INT8" in file.parent.name else float_paths)[name] = file
    return [
        Peer(name, path, int8_paths.get(name))
        for name, path in sorted((int8_paths | float_paths).items())
    ]


def _parse_peer_name(filename: str) -> str | None:
    if match := _OSNET_FILENAME.fullmatch(filename):
        return f"OSNet x{match[1]}.{match[2]}"
    if match := _INTEL_FILENAME.fullmatch(filename):
        return f"Intel {match[1]}"
    return None
