"""Recognizing a file that was given as a model, but is neither a checkpoint nor a bundle."""

import mimetypes
import re
from pathlib import Path

from cdpm.runtime.messages import format_command

_USAGE = "Give a bundle directory or a safetensors checkpoint as the model."
_CONVERT = "Export it to ONNX with its own framework, then run cdpm import on the result."
_SIGNATURES = {
    "a video": rb".{4}ftyp(?!hei|mif|avif)|RIFF.{4}AVI |\x1aE\xdf\xa3|FLV\x01|\0\0\0?\x01[g@\xba]",
    "an image": rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP",
    "a gallery or another SQLite database": rb"SQLite format 3",
}
_FRAMEWORK_FILES = {
    "a PyTorch pickle, which is never loaded": (".pt", ".pth", ".ckpt", ".pkl", ".pth.tar"),
    "an OpenVINO IR file": (".xml", ".bin"),
    "a TensorRT engine": (".engine", ".plan", ".trt"),
    "a TensorFlow model": (".pb", ".tflite", ".h5", ".keras"),
}


def describe_foreign_file(path: Path) -> str | None:
    """Return what `path` is and what to do, or None if it may be a checkpoint, even a corrupt one.

    Raises OSError if `path` cannot be read.
    """
    if not path.is_file():
        return f"{path} is not a regular file. {_USAGE}"
    with path.open("rb") as file:
        header = file.read(16)
    if header[4:9] == b"\0\0\0\0{":  # safetensors: a 64-bit length, then JSON.
        return None
    name = path.name.lower()
    # An ONNX file starts with the protobuf field ir_version, and a length-delimited field follows.
    if name.endswith(".onnx") or re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x32\x3a\x42]", header):
        command = format_command("cdpm", "import", path, "--like", "NAME", "--out", "BUNDLE")
        return f"{path} is an ONNX model, not a bundle. Convert it first: {command}"
    media_type = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL) or kind.split()[-1] == media_type:
            hint = " To find the people in it, run cdpm track." if kind == "a video" else ""
            return f"{path} is {kind}, not a model. {_USAGE}{hint}"
    for kind, suffixes in _FRAMEWORK_FILES.items():
        if name.endswith(suffixes):
            return f"{path} is no safetensors checkpoint: it is {kind}. {_CONVERT}"
    if name.endswith(".safetensors"):
        return None
    return f"{path} is no safetensors checkpoint. {_USAGE}"
