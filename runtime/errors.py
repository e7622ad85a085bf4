"""The exceptions that users catch, and the messages for optional packages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cdpm.runtime.messages import escape_log_record, format_single_line

logging.getLogger("cdpm").addFilter(escape_log_record)

_MODULES_BY_EXTRA = {
    "train": ("torch", "torchvision", "timm", "safetensors", "sklearn"),
    "onnx": ("onnx", "onnx_ir", "onnxscript", "google"),
    "video": ("av", "trackers", "supervision", "cv2", "jinja2", "scipy", "huggingface_hub"),
    "heic": ("pillow_heif",),
    "onnxruntime": ("onnxruntime",),
}


class CdpmError(Exception):
    """An error that the user can fix. The message names the parameter, its value and the remedy."""

    def __str__(self) -> str:
        return format_single_line(super().__str__())


class UnavailableError(CdpmError):
    """This machine lacks a package or a device. `backend="auto"` skips such a back end."""


@contextmanager
def explain_missing_extra(task: str, extra: str | None = None) -> Iterator[None]:
    """Turn a failed import of an optional package into an `UnavailableError` that names its extra.

    `task` is the subject of the message. `extra` overrides the smallest extra that has the package:
    give it when `task` needs a larger one, as "train" includes "onnx".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extras = [name for name, modules in _MODULES_BY_EXTRA.items() if module in modules]
        if not extras:
            raise
        raise UnavailableError(
            f"{task} needs the package {module}. "
            f"In cdpm's checkout, run: pip install '.[{extra or extras[0]}]'"
        ) from error
