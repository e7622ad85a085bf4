"""Comparing an engine's outputs with the model's reference outputs."""

from dataclasses import dataclass

import numpy as np

from cdpm.runtime.backends.runner import EngineRunner
from cdpm.runtime.bundle import Arrays
from cdpm.runtime.preprocess.crops import ResizedCrops

LIMITS = {"fp32": (0.9999, 0.002), "fp16": (0.999, 0.02), "int8": (0.98, 0.08)}
"""For each precision: the minimum mean cosine, and the maximum RMS error of scores and offsets."""
WORST_TO_MEAN = 5
"""How much further from 1 than the mean's limit a single crop's cosine may be."""


@dataclass(frozen=True)
class ParityMetrics:
    cosine: float
    """Mean over the crops, of the parts that were read at the reference windows."""
    worst_cosine: float
    head_error: float
    """The larger of the scores' and the offsets' RMS errors."""
    same_windows: float
    """The fraction of windows that equal the reference's. A move on a near-tie is no failure."""
    problem: str | None


def check_parity(runner: EngineRunner, expected: Arrays) -> ParityMetrics:
    """Run `expected["images"]`, and compare the outputs with the rest of `expected`."""
    actual = runner.run(ResizedCrops(expected["images"]), expected.get("windows"))
    return _compare_outputs(runner, actual, expected)


def run_self_check(runner: EngineRunner) -> ParityMetrics:
    """Check the first reference input alone and then all together, which uses other kernels."""
    reference = runner.model.load_reference_outputs(runner.config.view)
    image_count = len(reference["images"])
    session_count = runner.engine.batch_limits.throughput_session_count
    # With three crops, an OpenVINO session runs both its model for a pair and that for one crop.
    all_indices = np.arange(max(image_count, 3 * session_count)) % image_count
    run_outputs = []
    for indices in ([0], all_indices):
        windows = reference["windows"][indices] if "windows" in reference else None
        run_outputs.append(runner.run(ResizedCrops(reference["images"][indices]), windows))
    actual = {name: np.concatenate([run[name] for run in run_outputs]) for name in run_outputs[0]}
    expected = {name: values[[0, *all_indices]] for name, values in reference.items()}
    return _compare_outputs(runner, actual, expected)


def _compare_outputs(runner: EngineRunner, actual: Arrays, expected: Arrays) -> ParityMetrics:
    manifest, config = runner.model.manifest, runner.config
    if not all(np.isfinite(values).all() for values in actual.values()):
        return ParityMetrics(0.0, 0.0, 0.0, 0.0, "its outputs are not finite")
    embeddings = np.stack([actual["vectors"], expected["vectors"]])
    norm_error = np.ptp(np.linalg.norm(embeddings, axis=2), axis=0).max()
    head_error, same_windows, windows_are_consistent = 0.0, 1.0, True
    if manifest.selection is not None:
        head_error = max(_compute_rms(actual[key] - expected[key]) for key in ("scores", "offsets"))
        windows = manifest.selection.select_windows(actual["scores"], actual["offsets"])
        same_windows = float((windows == expected["windows"]).mean())
        windows_are_consistent = config.layout == "split" or (windows == actual["windows"]).all()
        # A fused graph cannot be given windows, so omit the segments whose window moved.
        is_same_window = actual["windows"] == expected["windows"]
        segment_mask = np.stack(
            [is_same_window[:, list(s.windows)].all(1) for s in manifest.segments], 1
        )
        mask = np.repeat(segment_mask, [segment.size for segment in manifest.segments], axis=1)
        embeddings = (embeddings * mask)[:, segment_mask.any(1)]
    norms = np.maximum(np.linalg.norm(embeddings, axis=2).prod(0), 1e-12)
    cosines = embeddings.prod(0).sum(1) / norms if len(norms) else np.zeros(1)
    mean_cosine, min_crop_cosine = float(cosines.mean()), float(cosines.min())

    min_cosine, max_head_error = LIMITS[config.precision]
    min_cosine = manifest.min_cosines.get(config.precision, min_cosine)
    problem = None
    if head_error > max_head_error:
        problem = (
            f"its window scores or offsets have an RMS error of {head_error:.3f} (limit "
            f"{max_head_error})"
        )
    elif not windows_are_consistent:
        problem = "its windows differ from those that its scores and offsets select"
    elif mean_cosine < min_cosine or 1 - min_crop_cosine > WORST_TO_MEAN * (1 - min_cosine):
        problem = (
            f"its cosine to the reference is {mean_cosine:.5f}, with a minimum of "
            f"{min_crop_cosine:.5f} (limit {min_cosine})"
        )
    elif norm_error > 1e-3:
        problem = f"its embedding norms have an error of {norm_error:.4f} (limit 0.001)"
    return ParityMetrics(mean_cosine, min_crop_cosine, head_error, same_windows, problem)


def _compute_rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))
