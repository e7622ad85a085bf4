import os
import subprocess
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from cdpm.runtime.messages import escape_control_characters, format_command, quote_path

FILENAMES = st.binary(min_size=1, max_size=12).map(lambda name: name.replace(b"\0", b"'"))


@given(st.lists(FILENAMES, min_size=1, max_size=5))
@example([b"a b", b"$(id)", b"it's\\\x1b[31m1", b"\xff\n", "Zoë\u202e".encode()])
def test_a_shell_reads_back_the_arguments_of_format_command(filenames):
    command = format_command("printf", r"%s\0", *map(os.fsdecode, filenames))
    assert escape_control_characters(command) == command
    assert subprocess.check_output(["bash", "-c", command]).split(b"\0")[:-1] == filenames


def test_quote_path_leaves_a_plain_path_and_keeps_a_dash_from_being_an_option():
    assert quote_path(Path("crops/anna.jpg")) == "crops/anna.jpg"
    assert quote_path(Path("-1_c1.jpg")) == "./-1_c1.jpg"


def test_escape_control_characters_keeps_ordinary_text():
    text = "Zoë Иван 山田\u3000太郎 a\xa0b"
    assert escape_control_characters(text + "\r\u202e") == text + "\\r\\u202e"
