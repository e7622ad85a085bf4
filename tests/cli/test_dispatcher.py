"""What all commands share: dispatch, `--json`, exit statuses, and the escaping of users' text."""

import json
import logging
import sys
from types import SimpleNamespace

import pytest

from cdpm import CdpmError, __version__
from cdpm.__main__ import find_modules, main
from cdpm.cli.command import Report, format_table, run_command


@pytest.fixture
def run_fake_command(monkeypatch, capsys):
    """Runs a command whose `run` is given. Returns its exit status, stdout and stderr."""

    def run(function, *argv, add_arguments=lambda parser: None, **constants):
        module = SimpleNamespace(add_arguments=add_arguments, run=function, **constants)
        monkeypatch.setitem(sys.modules, "fake_command", module)
        return run_command("cdpm fake", "fake_command", argv), *capsys.readouterr()

    return run


@pytest.mark.parametrize(("argv", "package"), [([], "commands"), (["measure"], "measurements")])
def test_help_lists_each_module_with_a_summary(argv, package, capsys):
    assert main(argv) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[2:]]
    assert dict(lines).keys() - {"measure"} == find_modules(package).keys()


def test_unknown_command_lists_the_valid_ones(capsys):
    assert main(["evaluate"]) == 2
    assert " eval, " in capsys.readouterr().err
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"cdpm {__version__}\n"


@pytest.mark.parametrize("argv", ["--json list", "list --json"])
def test_json_option_works_on_both_sides_of_a_subcommand(run_fake_command, argv):
    _, output, _ = run_fake_command(
        lambda _: Report({"count": 2}, "two"),
        *argv.split(),
        add_arguments=lambda parser: parser.add_subparsers().add_parser("list"),
    )
    assert json.loads(output) == {"count": 2}


def test_control_codes_reach_neither_stream(run_fake_command, caplog):
    def run(_):
        logging.getLogger("cdpm").warning("Skipped %s", "\x1b[2J.jpg")
        return Report({}, "Zoë \x1b]0;title\x07\nsecond line", failure="No file \x9b1m\udcff.jpg")

    assert run_fake_command(run) == (
        1,
        "Zoë \\x1b]0;title\\x07\nsecond line\n",
        "cdpm fake: No file \\x9b1m\\udcff.jpg\n",
    )
    assert caplog.messages == ["Skipped \\x1b[2J.jpg"]


@pytest.mark.parametrize(
    ("error", "constants", "status", "message"),
    [
        (CdpmError("No file 'a  b.jpg'."), {}, 1, "No file 'a  b.jpg'."),
        (PermissionError(13, "Permission denied", "out.npz"), {}, 1, "denied: 'out.npz'"),
        (ModuleNotFoundError(name="onnx"), {}, 1, "pip install '.[onnx]'"),
        (ModuleNotFoundError(name="onnx"), {"EXTRA": "train"}, 1, "pip install '.[train]'"),
        (ModuleNotFoundError(name="av.video"), {}, 1, "pip install '.[video]'"),
        (KeyboardInterrupt(), {}, 130, ""),
    ],
)
def test_errors_give_a_status_and_one_line(run_fake_command, error, constants, status, message):
    def run(_):
        raise error

    actual_status, _, errors = run_fake_command(run, **constants)
    assert (actual_status, len(errors.splitlines())) == (status, 1 if message else 0)
    assert message in errors


def test_a_cell_cannot_add_rows_or_columns_to_a_table():
    assert format_table(["label"], [["a|b\nc"]]).splitlines()[2:] == [r"| a\|b\nc |"]


def test_usage_errors_do_not_echo_a_stream_password(capsys):
    url = "rtsp://admin:secret@camera.invalid/live?pwd=secret"
    assert main([url]) == 2
    with pytest.raises(SystemExit):
        main(["bench", "default", url])
    errors = capsys.readouterr().err
    assert (errors.count("rtsp://..."), errors.count("secret")) == (2, 0)


def test_a_partial_result_is_printed_with_its_own_exit_status(run_fake_command):
    report = Report({}, "2 people", failure="Interrupted.", exit_status=130)
    assert run_fake_command(lambda _: report) == (130, "2 people\n", "cdpm fake: Interrupted.\n")
