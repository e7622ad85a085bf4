"""PyInstaller finds the hook in this directory through the `pyinstaller40` entry point."""

from pathlib import Path


def get_hook_directories() -> list[str]:
    return [str(Path(__file__).parent)]
