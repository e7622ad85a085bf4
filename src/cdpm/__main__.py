"""The `cdpm` command: finds the module of a command or measurement, and runs it."""

import ast
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from cdpm import __version__
from cdpm.cli.command import redact_urls, run_command

_CLI_DIRECTORY = Path(__file__).parent / "cli"
_NAME_BY_MODULE = {"evaluate": "eval", "import_model": "import"}
_MEASURE_SUMMARY = "Run one of the benchmarks behind the figures in the docs."


def find_modules(package: str) -> dict[str, Path]:
    """Return the source file of each module in `cdpm.cli.<package>`, by its command-line name."""
    return {
        _NAME_BY_MODULE.get(path.stem, path.stem.replace("_", "-")): path
        for path in (_CLI_DIRECTORY / package).glob("[a-z]*.py")
    }


def _read_summary(path: Path) -> str:
    """Return the first paragraph of a module's docstring, without importing the module."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return " ".join(docstring.partition("\n\n")[0].split())


def _print_help(usage: str, summaries: Mapping[str, str]) -> None:
    width = max(map(len, summaries), default=0)
    print(f"usage: {usage} [--help] [--json] ...\n")
    for name, summary in sorted(summaries.items()):
        print(f"  {name:<{width}}  {summary}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    program, package, noun = "cdpm", "commands", "command"
    groups = {"measure": _MEASURE_SUMMARY}
    if arguments[:1] == ["measure"]:
        program, package, noun, groups = "cdpm measure", "measurements", "subject", {}
        del arguments[0]
    name, *rest = arguments or ["--help"]
    modules = find_modules(package)
    if name in modules:
        return run_command(f"{program} {name}", f"cdpm.cli.{package}.{modules[name].stem}", rest)
    if name == "--version":
        print(f"cdpm {__version__}")
    elif name in ("-h", "--help"):
        summaries = {name: _read_summary(path) for name, path in modules.items()}
        _print_help(f"{program} {noun.upper()}", summaries | groups)
    else:
        choices = ", ".join(sorted([*modules, *groups]))
        print(
            f"{program}: no {noun} {redact_urls(name)!r}. Choose from {choices}.", file=sys.stderr
        )
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
