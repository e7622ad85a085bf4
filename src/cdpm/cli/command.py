"""Parsing, printing and error handling that every command shares.

A command is a module with `add_arguments(parser)` and `run(arguments) -> Report`. It imports
optional packages inside `run`, so that `--help` works without them, and may name the extra that
it needs in `EXTRA`.
"""

import argparse
import importlib
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TextIO

from cdpm.runtime.backends.registry import BACKENDS
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.manifest import LAYOUTS, PRECISIONS
from cdpm.runtime.messages import escape_control_characters, format_single_line

_URL = re.compile(r"\b([a-z][a-z0-9+]+:/+)\S+", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    """What `--json` prints."""
    text: str
    failure: str | None = None
    """Set when there are results to show, but the command did not succeed."""
    exit_status: int = 1
    """The exit status if `failure` is set."""


class _Parser(argparse.ArgumentParser):
    """A parser that takes `--json`, as do its subparsers, and reports errors on one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )

    def error(self, message: str) -> NoReturn:
        message = format_single_line(redact_urls(message))
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def redact_urls(text: str) -> str:
    """Keep only the scheme of each URL in `text`, since a stream's URL can hold a password."""
    return _URL.sub(r"\1...", text)


def print_text(text: str, stream: TextIO | None = None) -> None:
    """Print `text` to `stream` or stdout, escaping control codes and unencodable characters."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(escape_control_characters, text.split("\n")))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def run_command(name: str, module: str, argv: Sequence[str] | None = None) -> int:
    """Parse `argv`, run the command in `module`, print its report, and return the exit status."""
    logging.basicConfig(format="%(message)s")
    try:
        with explain_missing_extra(name):
            command = importlib.import_module(module)
        parser = _Parser(prog=name, description=command.__doc__)
        command.add_arguments(parser)
        arguments = parser.parse_args(argv, argparse.Namespace(json=False))
        with explain_missing_extra(name, getattr(command, "EXTRA", None)):
            report: Report = command.run(arguments)
        output = json.dumps(report.data, indent=2, default=str) if arguments.json else report.text
        if output:
            print_text(output)
        if report.failure:
            print_text(f"{name}: {format_single_line(report.failure)}", sys.stderr)
            return report.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except (CdpmError, OSError) as error:
        print_text(f"{name}: {error}", sys.stderr)
        return 1
    return 0


def parse_positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argument type for finite numbers above zero."""

    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def add_model_argument(parser: argparse.ArgumentParser, name: str = "MODEL") -> None:
    parser.add_argument("model", nargs="?", metavar=name, help="if left out, the default model")


def add_engine_arguments(parser: argparse.ArgumentParser, model_option: bool = True) -> None:
    if model_option:
        parser.add_argument("--model", help="a bundle or checkpoint (default: the default model)")
    for name, valid in (("backend", BACKENDS), ("precision", PRECISIONS), ("layout", LAYOUTS)):
        parser.add_argument(f"--{name}", type=str.lower, choices=["auto", *valid], default="auto")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=parse_positive(int))


def add_view_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--view", help="the camera, for a model with a network for each")


def create_embedder(arguments: argparse.Namespace, model: str | None = None) -> Embedder:
    names = ("backend", "precision", "layout", "device", "threads")
    return Embedder(model or arguments.model, **{name: getattr(arguments, name) for name in names})


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    lines = [
        list(header),
        *([escape_control_characters(cell).replace("|", r"\|") for cell in row] for row in rows),
    ]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
