"""The input that a third party's model expects, and the presets of well-known projects."""

from dataclasses import dataclass, fields, replace

import numpy as np

from cdpm.runtime.errors import CdpmError

Channels = tuple[float, ...]
MIN_SIDE, MAX_SIDE = 16, 1024


@dataclass(frozen=True)
class InputFormat:
    """The model takes `(pixel - mean) / std`, for pixels from 0 to 255. None is "not given"."""

    size: tuple[int, int] | None = None
    """Height and width."""
    color: str | None = None
    """The channel order, "rgb" or "bgr". `mean` and `std` are in this order."""
    mean: Channels | None = None
    std: Channels | None = None

    def fill_from(self, defaults: "InputFormat") -> "InputFormat":
        """Take from `defaults` each field that is None."""
        if self.color and defaults.color and self.color != defaults.color:
            mean, std = (values and values[::-1] for values in (defaults.mean, defaults.std))
            defaults = replace(defaults, mean=mean, std=std)
        names = [field.name for field in fields(self)]
        return InputFormat(*(getattr(self, name) or getattr(defaults, name) for name in names))

    def normalize(self, images: np.ndarray) -> np.ndarray:
        """Convert (N, H, W, 3) RGB pixels to the model's values, with channels still last."""
        ordered_pixels = images[..., ::-1] if self.color == "bgr" else images
        return np.asarray((ordered_pixels - np.array(self.mean)) / np.array(self.std))


_IMAGENET = InputFormat((256, 128), "rgb", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_RAW_PIXELS = InputFormat((256, 128), "rgb", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
PRESETS = {
    # torchreid/utils/feature_extractor.py
    "torchreid": _IMAGENET,
    # tools/deploy/onnx_inference.py. Baseline.preprocess_image normalizes inside the graph.
    "fast-reid": _RAW_PIXELS,
    # models/intel/person-reidentification-retail-0287/README.md
    "omz": replace(_RAW_PIXELS, color="bgr"),
}
OMZ_TRAINING_EXPORT = _IMAGENET
"""The ONNX files from which Open Model Zoo's IR files were converted. Each IR file records that
its conversion added the reversal of the channels, the mean and the scale."""


def check_input_format(user_format: InputFormat, like: str | None) -> InputFormat:
    """Validate the user's options, and return them with `mean` and `std` on the 0 to 255 scale."""
    if like is not None and like not in PRESETS:
        raise CdpmError(f"--like is {like!r}. Choose {', '.join(PRESETS)}.")
    missing_options = [
        f"--{name}" for name in ("color", "mean", "std") if getattr(user_format, name) is None
    ]
    if like is None and missing_options:
        raise CdpmError(
            "An ONNX file does not specify its preprocessing, and wrong values silently reduce "
            f"accuracy. Give --like {'|'.join(PRESETS)}, or {', '.join(missing_options)}."
        )
    if user_format.color not in (None, "rgb", "bgr"):
        raise CdpmError(f"--color is {user_format.color!r}. Choose rgb or bgr.")
    for name in ("mean", "std"):
        if (values := getattr(user_format, name)) is None:
            continue
        is_valid = all(0 <= x < 1e4 and (x > 0 or name == "mean") for x in values)
        if len(values) not in (1, 3) or not is_valid:
            raise CdpmError(
                f"--{name} is {list(values)}. Give one positive number, or one for each channel."
            )
    mean_max, std_max = (max(values or (0,)) for values in (user_format.mean, user_format.std))
    if mean_max > 1 and 0 < std_max < 1:
        raise CdpmError(
            f"--mean {mean_max:g} is for pixels from 0 to 255, but --std {std_max:g} is for 0 to "
            f"1. If the model multiplies by {std_max:g}, give --std {1 / std_max:g}."
        )
    # Torchvision's convention, for pixels from 0 to 1. No model subtracts 0.485 from 0 to 255.
    is_unit_mean = 0 < mean_max < 1
    is_unit_std = std_max < 1 or (is_unit_mean and std_max == 1)
    mean = _scale_channels(user_format.mean, 255 if is_unit_mean else 1)
    std = _scale_channels(user_format.std, 255 if is_unit_std else 1)
    return replace(user_format, mean=mean, std=std)


def _scale_channels(values: Channels | None, scale: int) -> Channels | None:
    return values and tuple(scale * x for x in np.resize(values, 3).tolist())
