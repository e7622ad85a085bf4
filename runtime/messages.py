"""Users' text (file names, labels) in messages, log lines and suggested shell commands."""

import logging
import os
import re
import shlex
import subprocess

# C0 and C1 controls, line separators, bidirectional overrides, and undecodable bytes of file names.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with each control character, newlines too, as a backslash escape."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_single_line(message: str) -> str:
    """Join the lines of `message` with spaces, and escape its other control characters."""
    return escape_control_characters(re.sub(r"\s*\n\s*", " ", message.strip()))


def quote_path(path: object) -> str:
    """Return `path` as one printable shell word, quoted only if it needs to be."""
    text = str(path)
    if isinstance(path, os.PathLike) and text.startswith("-"):
        text = os.path.join(os.curdir, text)  # Otherwise a command parses it as an option.
    if os.name == "nt":
        return escape_control_characters(subprocess.list2cmdline([text]))
    if not _CONTROL_CHARACTER.search(text):
        return shlex.quote(text)
    escaped = _CONTROL_CHARACTER.sub(
        lambda match: "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0])),
        re.sub(r"[\\']", r"\\\g<0>", text),
    )
    return f"$'{escaped}'"


def format_command(*arguments: object) -> str:
    """Return a command line that can be pasted into a shell."""
    return " ".join(map(quote_path, arguments))


def escape_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that passes every record, with its message on one printable line."""
    record.msg, record.args = format_single_line(record.getMessage()), None
    return True
