"""Converting in a child process, so that a hostile file can neither crash nor hang this one."""

import logging
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from cdpm.export.importing.conversion import ConvertedModel, ImportRequest, convert_model
from cdpm.export.importing.loading import MAX_MODEL_BYTES, UnsupportedModelError
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.messages import quote_path

TIMEOUT_SECONDS = 300
MAX_MEMORY_BYTES = 16 << 30
_OTHER_FORMATS = (".pt", ".pth", ".tar", ".xml", ".safetensors", ".engine", ".tflite", ".pb")


def convert_in_child_process(request: ImportRequest) -> ConvertedModel:
    result = _explain_unreadable_file(request.path) or _run_child(request)
    if isinstance(result, str):
        raise CdpmError(f"Cannot import {quote_path(request.path)}: {result}.")
    return result


def _explain_unreadable_file(path: Path) -> str | None:
    if not path.is_file():
        return "the file does not exist. Give the path of an .onnx file"
    if (byte_count := path.stat().st_size) > MAX_MODEL_BYTES:
        return f"it has {byte_count >> 20:,} MiB. Give a model of up to {MAX_MODEL_BYTES >> 20} MiB"
    if path.suffix.lower() in _OTHER_FORMATS:
        return "it is not an ONNX file. Export it to ONNX with its own framework first"
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return "it is a Git LFS pointer, not the model. Fetch that with git lfs pull"
    return None


def _run_child(request: ImportRequest) -> ConvertedModel | str:
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result")
        # -P: the working directory may have come with the model, so no module is imported from it.
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_request()"]
        message = pickle.dumps((request, result_path))
        try:
            child = subprocess.run(
                command, input=message, capture_output=True, timeout=TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"reading it took over {TIMEOUT_SECONDS} seconds. Give a smaller model"
        if child.returncode:
            details = child.stderr.decode(errors="replace").strip()[-200:]
            return (
                f"the ONNX reader crashed on it (status {child.returncode}: {details}). "
                "Download or export it again"
            )
        result: ConvertedModel | str = pickle.loads(result_path.read_bytes())
    return result


def try_convert_model(request: ImportRequest) -> ConvertedModel | str:
    """Return the converted model, or the reason for refusing it."""
    try:
        return convert_model(request)
    except UnsupportedModelError as error:
        return str(error)[:2000]
    except Exception as error:  # On a malformed graph, onnx and OpenVINO raise many kinds.
        details = " ".join(str(error).split())[-400:] or type(error).__name__
        return f"it is not a valid model with static shapes ({details}). Export it again"


def serve_request() -> None:
    """The child's entry point: read a request from stdin, and write its result to a file."""
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard_limit))
    logging.disable()
    request, result_path = pickle.load(sys.stdin.buffer)
    result_path.write_bytes(pickle.dumps(try_convert_model(request)))
