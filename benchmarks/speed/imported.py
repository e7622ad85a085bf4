"""An imported OSNet beside its source: as BoxMOT serves it, and in accuracy."""

import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from cdpm.benchmarks.peers import Peer
from cdpm.benchmarks.speed.scenes import draw_street_scene
from cdpm.benchmarks.speed.timing import Timing, time_interleaved
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Dataset

FRAME_SIZE = (1080, 1920)
BOX_COUNTS = (1, 8)


def time_beside_boxmot(
    source: Path, embedder: Embedder, seconds: float
) -> dict[int, dict[str, Timing]]:
    """Time a frame's boxes to embeddings, by box count. `source` is an OSNet x0.25 ONNX file."""
    functions = _create_boxmot_functions(source)
    functions["cdpm"] = lambda boxes, frame: embedder.embed_boxes(frame, boxes, color="bgr")
    timings = {}
    for box_count in BOX_COUNTS:
        frame, boxes = draw_street_scene(FRAME_SIZE, box_count)
        calls = {name: partial(function, boxes, frame) for name, function in functions.items()}
        timings[box_count] = time_interleaved(calls, seconds)
    return timings


def score_beside_source(source: Path, embedder: Embedder, dataset: Dataset) -> dict[str, float]:
    """Return the mAP of the source and of `embedder`, and the mean cosine between the two."""
    paths = [sample.path for sample in (*dataset.query, *dataset.gallery)]
    embeddings = {"source": Peer("source", source).embed(paths), "imported": embedder.embed(paths)}
    results = {"cosine": float(np.multiply(*embeddings.values()).sum(1).mean())}
    for name, rows in embeddings.items():
        query, gallery = np.split(rows, [len(dataset.query)])
        results[f"{name}_map"] = compute_scores(query, dataset.query, gallery, dataset.gallery).map
    return results


def _create_boxmot_functions(source: Path) -> dict[str, Any]:
    """Return `get_features` of BoxMOT's back ends. PyTorch, its default, has random weights."""
    import torch
    from boxmot.reid.backends.onnx_backend import ONNXBackend
    from boxmot.reid.backends.openvino_backend import OpenVinoBackend
    from boxmot.reid.backends.pytorch_backend import PyTorchBackend
    from boxmot.reid.core.registry import ReIDModelRegistry
    from boxmot.utils.checks import RequirementsChecker

    with (
        # BoxMOT would run pip, to replace ONNX Runtime with the version that it pins.
        mock.patch.object(RequirementsChecker, "check_packages"),
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as directory,
    ):
        checkpoint_path = Path(directory, "osnet_x0_25_msmt17.pt")
        module = ReIDModelRegistry.build_model(
            "osnet_x0_25", checkpoint_path, 1041, pretrained=False
        )
        torch.save(module.state_dict(), checkpoint_path)
        ir_directory = Path(directory, "osnet_x0_25_msmt17_openvino_model")
        ir_directory.mkdir()
        ov.save_model(ov.Core().read_model(source), ir_directory / "osnet_x0_25_msmt17.xml", False)
        backends = {
            "BoxMOT on PyTorch": (PyTorchBackend, checkpoint_path),
            "BoxMOT on OpenVINO": (OpenVinoBackend, ir_directory),
            "BoxMOT on ONNX Runtime": (ONNXBackend, source),
        }
        return {
            name: backend(path, torch.device("cpu"), half=False).get_features
            for name, (backend, path) in backends.items()
        }
