"""A second instance of Pillow's modules, isolated from the host program's.

Pillow keeps its settings in module globals, and hosts change them: `LOAD_TRUNCATED_IMAGES` turns a
damaged file into a half-grey image, and Ultralytics replaces `Image.open` with a function that runs
pip. Pillow imports its own modules relatively, so it can be imported again under another name.
"""

import sys
import threading
from functools import cache
from importlib import import_module, util
from typing import Any

import PIL

MAX_PIXELS = 1 << 27
"""Four 8K frames."""
_PACKAGE_NAME = "_cdpm_pillow"
_IMPORT_LOCK = threading.Lock()


@cache
def import_pillow_module(name: str) -> Any:
    """Return the private instance of the module `PIL.<name>`."""
    with _IMPORT_LOCK:
        if _PACKAGE_NAME not in sys.modules:
            spec: Any = util.spec_from_file_location(_PACKAGE_NAME, PIL.__file__)
            sys.modules[_PACKAGE_NAME] = package = util.module_from_spec(spec)
            spec.loader.exec_module(package)
            vars(import_module(f"{_PACKAGE_NAME}.Image"))["MAX_IMAGE_PIXELS"] = MAX_PIXELS
        return import_module(f"{_PACKAGE_NAME}.{name}")
