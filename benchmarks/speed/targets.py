"""The speed targets on a CPU. Each is a ratio of times from one interleaved run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from cdpm.benchmarks.peers import Peer
from cdpm.benchmarks.speed.comparison import (
    BOX_COUNTS,
    FRAME_SIZE,
    OURS,
    Calls,
    Comparison,
    Measure,
    format_box_count,
)
from cdpm.benchmarks.speed.gpu_targets import measure_on_tensorrt
from cdpm.benchmarks.speed.networks import REQUEST_SIZE_BY_STREAM_MODE, create_openvino_calls
from cdpm.benchmarks.speed.peer_networks import PeerNetworks, export_untrained_osnet
from cdpm.benchmarks.speed.scenes import draw_crops, draw_street_scene
from cdpm.benchmarks.speed.timing import Call, call_repeatedly, measure_startup
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import explain_missing_extra
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.indexing import Listing, index_crops
from cdpm.runtime.synthetic import draw_person

INDEX_BATCH_SIZE, INDEX_BATCH_COUNT = 40, 25
CROWD_BOX_COUNT = 100
STARTUP_RUN_COUNT = 3
MIN_SPEED_RATIO_BY_PEER = {"OSNet x0.25": 1.1, "Intel 0287": 2.0}
"""These hold for a CPU with VNNI."""
MIN_PEAK_FRACTION_BY_BOX_COUNT = {1: 0.70, 13: 0.72}


def compare_speed(peers: Sequence[Peer], seconds: float) -> Comparison:
    """Measure every target that the installed packages allow, for the default model."""
    comparison = Comparison(seconds)
    with TemporaryDirectory() as name, Embedder(device="cpu") as embedder:
        directory = Path(name)
        with comparison.skip_if_unavailable("the peers"):
            peers = peers or [export_untrained_osnet(directory)]
        networks = [PeerNetworks(peer) for peer in peers]
        for each in networks:
            with comparison.skip_if_unavailable(f"{each.peer.name} in other precisions"):
                each.convert(directory)
        groups = {
            "the peers": _measure_peers(comparison, embedder, networks),
            "the time outside the engine": _measure_overhead(comparison, embedder),
            "the INT8 peak": _measure_peak_fraction(comparison, directory),
            "cdpm index": _measure_indexing(comparison, embedder, directory),
            "part detection": _measure_part_detection(comparison),
            "other frames": _measure_frames(comparison, embedder),
            "the start": _measure_startup(),
            "TensorRT": measure_on_tensorrt(comparison, networks),
        }
        for group, measures in groups.items():
            with comparison.skip_if_unavailable(group):
                comparison.measures += measures
    return comparison


def _measure_peers(
    comparison: Comparison, embedder: Embedder, networks: Sequence[PeerNetworks]
) -> Iterator[Measure]:
    """Compare our time from a frame with each peer's network alone, at its fastest precision."""
    for box_count in BOX_COUNTS:
        group = format_box_count(box_count)
        calls: Calls = {(OURS, "embed_boxes"): _create_frame_call(embedder, box_count)}
        for each in networks:
            calls |= each.create_cpu_calls(box_count)
        comparison.time_group(group, calls)
        for name in (each.peer.name for each in networks):
            ratio = comparison.get_fastest(group, name) / comparison.get_fastest(group, OURS)
            yield Measure(
                f"speed against {name}, {group}", ratio, MIN_SPEED_RATIO_BY_PEER.get(name)
            )


def _measure_overhead(comparison: Comparison, embedder: Embedder) -> Iterator[Measure]:
    # A small difference of two times needs more samples than a run with slow peers gives it.
    box_count = BOX_COUNTS[-1]
    calls = _create_engine_calls(box_count)
    calls["embed_boxes",] = _create_frame_call(embedder, box_count)
    comparison.time_group("overhead", calls)
    get_time = partial(comparison.get_fastest, "overhead")
    name, total = f"time outside the engine, {box_count} boxes", get_time("embed_boxes")
    engine_time = min(get_time("engine", mode) for mode in REQUEST_SIZE_BY_STREAM_MODE)
    yield Measure(name, 1 - engine_time / total, maximum=0.12)
    yield Measure(f"{name}, if a graph for {box_count} counts", 1 - get_time("engine") / total)


def _measure_peak_fraction(comparison: Comparison, directory: Path) -> Iterator[Measure]:
    with explain_missing_extra("Counting multiply-adds"):
        from cdpm.benchmarks.speed import arithmetic

    ideal_path = arithmetic.write_ideal_network(directory / "ideal.onnx")
    ideal_calls = create_openvino_calls(ideal_path, arithmetic.IDEAL_SAMPLE_SHAPE, 1)
    calls: Calls = {("ideal", mode): c for mode, c in ideal_calls.items()}
    for box_count in BOX_COUNTS:
        engine_calls = _create_engine_calls(box_count)
        calls |= {(format_box_count(box_count), *key): c for key, c in engine_calls.items()}
    comparison.time_group("peak", calls)
    peak_rate = arithmetic.count_multiply_adds(ideal_path) / comparison.get_fastest("peak", "ideal")
    multiply_adds = arithmetic.count_multiply_adds(_get_int8_graph()[0])
    for box_count, minimum in MIN_PEAK_FRACTION_BY_BOX_COUNT.items():
        group = format_box_count(box_count)
        rate = box_count * multiply_adds / comparison.get_fastest("peak", group)
        yield Measure(f"the engine's share of the INT8 peak, {group}", rate / peak_rate, minimum)
    yield Measure("the INT8 peak, billion multiply-adds a second", peak_rate / 1e6)
    yield Measure("the default model, billion multiply-adds", multiply_adds / 1e9)


def _measure_indexing(
    comparison: Comparison, embedder: Embedder, directory: Path
) -> Iterator[Measure]:
    """Time listing, reading, decoding, embedding and storing, with the model already loaded."""
    crop_directory, run_indices = directory / "crops", count()
    for index in range(INDEX_BATCH_SIZE * INDEX_BATCH_COUNT):
        person_directory = crop_directory / str(index % 50)
        person_directory.mkdir(parents=True, exist_ok=True)
        draw_person(index % 50, index).image.save(person_directory / f"{index}.jpg", quality=90)

    def index_directory() -> None:
        with Gallery(directory / f"{next(run_indices)}.db", embedder) as gallery:
            index_crops(gallery, embedder, Listing(crop_directory))

    calls: Calls = {
        key: partial(call_repeatedly, call, INDEX_BATCH_COUNT)
        for key, call in _create_engine_calls(INDEX_BATCH_SIZE).items()
    }
    comparison.time_group("index", calls | {("cdpm index",): index_directory})
    get_time = partial(comparison.get_fastest, "index")
    ratio = get_time("engine") / get_time("cdpm index")
    yield Measure("cdpm index, against the engine alone", ratio, minimum=0.9)


def _measure_part_detection(comparison: Comparison) -> Iterator[Measure]:
    """Compare models with and without a vertical head, all with random weights."""
    with explain_missing_extra("Exporting models without a vertical head", "train"):
        from cdpm.benchmarks.speed.untrained import MODELS, export_method, export_untrained_bundle
        from cdpm.training.models.checkpoint import load_checkpoint

    default = load_checkpoint(None).config
    headless = msgspec.structs.replace(default, vertical="none", visible_parts=None)
    variants = {
        "PCB": (export_method("PCB"), "fused", MODELS["PCB"].size),
        "CDPM": (export_method("CDPM"), "fused", MODELS["CDPM"].size),
        "CDPM, split": (export_method("CDPM"), "split", MODELS["CDPM"].size),
        "default": (export_untrained_bundle(default, ("int8",)), "fused", default.size),
        "default, headless": (export_untrained_bundle(headless, ("int8",)), "fused", default.size),
    }
    with ExitStack() as stack:
        calls: Calls = {}
        for name, (path, layout, size) in variants.items():
            embedder = stack.enter_context(Embedder(path, layout=layout, device="cpu"))
            calls[name,] = partial(embedder.embed, draw_crops(size, 1), color="rgb")
        comparison.time_group("one crop", calls)
    get_time = partial(comparison.get_fastest, "one crop")
    yield Measure("CDPM / PCB, ResNet-50", get_time("CDPM") / get_time("PCB"), maximum=1.15)
    yield Measure("split / fused, ResNet-50", get_time("CDPM, split") / get_time("CDPM"))
    fraction = 1 - get_time("default, headless") / get_time("default")
    yield Measure("part detection's share of the default model", fraction, maximum=0.07)


def _measure_frames(comparison: Comparison, embedder: Embedder) -> Iterator[Measure]:
    sizes = {"720p": (720, 1280), "4K": (2160, 3840)}
    calls: Calls = {
        (name,): _create_frame_call(embedder, CROWD_BOX_COUNT, size) for name, size in sizes.items()
    }
    comparison.time_group("crowd", calls)
    get_time = partial(comparison.get_fastest, "crowd")
    yield Measure(f"4K / 720p, {CROWD_BOX_COUNT} boxes", get_time("4K") / get_time("720p"))


def _measure_startup() -> Iterator[Measure]:
    seconds, megabytes = measure_startup(STARTUP_RUN_COUNT, device="cpu")
    yield Measure("seconds to the first embedding", seconds, maximum=1)
    yield Measure("peak memory of that process, MB", megabytes, maximum=300)


def _create_frame_call(
    embedder: Embedder, box_count: int, size: tuple[int, int] = FRAME_SIZE
) -> Call:
    return partial(embedder.embed_boxes, *draw_street_scene(size, box_count), color="bgr")


def _get_int8_graph() -> tuple[Path, tuple[int, ...]]:
    """Return the path and the sample shape of the default model's fused INT8 graph."""
    model = open_model(None)
    (graph,) = model.graphs("cpu", "int8", "fused", None)
    return model.path / graph.file, graph.inputs["images"].shape


def _create_engine_calls(batch_size: int) -> Calls:
    calls = create_openvino_calls(*_get_int8_graph(), batch_size)
    return {("engine", mode): call for mode, call in calls.items()}
