"""Each way to run a peer's network alone, so that its fastest precision is the one compared."""

import logging
import warnings
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from cdpm.benchmarks.peers import PEER_INPUT_SIZE, Peer
from cdpm.benchmarks.speed.comparison import Calls
from cdpm.benchmarks.speed.networks import (
    create_onnxruntime_call,
    create_openvino_calls,
    create_tensorrt_call,
)
from cdpm.benchmarks.speed.scenes import draw_crops
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.backends.tensorrt.runtime import TensorRtRuntime
from cdpm.runtime.bundle import open_model
from cdpm.runtime.errors import CdpmError, UnavailableError, explain_missing_extra
from cdpm.runtime.manifest import TensorSpec

_NCHW_SHAPE = (3, *PEER_INPUT_SIZE)
_NHWC_SHAPE = (*PEER_INPUT_SIZE, 3)
_CALIBRATION_CROP_COUNT = 16


@dataclass
class PeerNetworks:
    peer: Peer
    converted_paths: dict[tuple[str, str], Path] = field(default_factory=dict)
    """Graphs from our own conversion of the peer, by target and precision."""
    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    """The input and the output of those graphs."""

    def convert(self, directory: Path) -> None:
        """Write an ONNX peer in FP32, FP16 and INT8. Every layer is INT8, whatever that loses."""
        if self.peer.path.suffix != ".onnx":
            return
        with explain_missing_extra(f"Converting {self.peer.name} to INT8 and FP16", "onnx"):
            import onnx_ir

            from cdpm.export.calibration import calibrate_ranges
            from cdpm.export.contents import Graph, derive_precisions
            from cdpm.export.graph import load_graph
            from cdpm.export.importing.bundling import import_model

        import_model(self.peer.path, directory / self.peer.name, "torchreid")
        bundle = open_model(directory / self.peer.name)
        (spec,) = bundle.graphs("any", "fp32", "fused", None)
        self.tensors = spec.inputs | spec.outputs
        model = load_graph(bundle, spec)
        ranges = calibrate_ranges([model], draw_crops(PEER_INPUT_SIZE, _CALIBRATION_CROP_COUNT))
        for graph in derive_precisions(Graph(model), ["fp32", "fp16", "int8"], ranges):
            path = directory / f"{self.peer.name}-{graph.target}-{graph.precision}.onnx"
            onnx_ir.save(graph.model, path)
            self.converted_paths[graph.target, graph.precision] = path

    def create_cpu_calls(self, batch_size: int) -> Calls:
        """Return calls by the peer's name, the precision and the mode of execution."""
        peer = self.peer
        variants = {"fp32": (peer.path, _NCHW_SHAPE, "f32")}
        capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        for precision, hint in (("bf16", "bf16"), ("fp16", "f16")):
            if precision.upper() in capabilities:
                variants[precision] = (peer.path, _NCHW_SHAPE, hint)
        if peer.int8_path:
            variants["int8"] = (peer.int8_path, _NCHW_SHAPE, "f32")
        elif path := self.converted_paths.get(("cpu", "int8")):
            variants["int8"] = (path, _NHWC_SHAPE, "f32")
        calls: Calls = {
            (peer.name, precision, mode): call
            for precision, (path, shape, hint) in variants.items()
            for mode, call in create_openvino_calls(path, shape, batch_size, hint).items()
        }
        is_onnx = peer.path.suffix == ".onnx" and find_spec("onnxruntime")
        if is_onnx and (call := create_onnxruntime_call(peer.path, _NCHW_SHAPE, batch_size)):
            calls[peer.name, "fp32", "onnxruntime"] = call
        return calls

    def create_tensorrt_calls(
        self, runtime: TensorRtRuntime, batch_size: int, skipped: dict[str, str]
    ) -> Calls:
        """Return calls by the peer's name and the precision. Failed builds go into `skipped`."""
        calls: Calls = {}
        for (target, precision), path in self.converted_paths.items():
            try:
                if target != "cpu":
                    call = create_tensorrt_call(runtime, path, self.tensors, batch_size)
                    calls[self.peer.name, precision] = call
            except (CdpmError, RuntimeError) as error:
                skipped[f"{self.peer.name} in {precision} on TensorRT"] = str(error)
        return calls


def export_untrained_osnet(directory: Path) -> Peer:
    """Return OSNet x0.25 from the installed BoxMOT, with random weights and so the same speed."""
    if not find_spec("boxmot"):
        raise UnavailableError("Give their files with --peers PATH, or install BoxMOT.")
    import torch
    from boxmot.reid.core.registry import ReIDModelRegistry

    module = ReIDModelRegistry.build_model("osnet_x0_25", directory, 751, pretrained=False)
    path, example = directory / "osnet_x0_25.onnx", (torch.zeros(2, *_NCHW_SHAPE),)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        shapes = [{0: "batch"}]
        torch.onnx.export(module.eval(), example, path, dynamic_shapes=shapes, verbose=False)
    return Peer("OSNet x0.25", path)
