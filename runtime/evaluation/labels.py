"""Person and camera labels: their normal form, and the file names that encode them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.messages import quote_path

_JUNK_LABELS = {"-1", "junk", "distractor", "distractors", "unknown", "n/a", "#n/a", "?"}
_MARKET_STYLE_NAME = re.compile(r"(-?\d+)_c(\d+)(?:s\d+)?[_.]", re.IGNORECASE)
MARKET_NAME = re.compile(r"-?\d+_c\d+s\d+_", re.IGNORECASE)
DUKE_NAME = re.compile(r"\d+_c\d+_f\d", re.IGNORECASE)
MSMT_NAME = re.compile(r"(\d{4})_\d{3,}_(\d\d)_\d{4}(?:morning|noon|afternoon)_", re.IGNORECASE)


@lru_cache(maxsize=4096)
def normalize_label(text: str) -> str:
    """Return `text` in NFC with single spaces, and each byte that is not UTF-8 as `\\xNN`."""
    decoded_text = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", decoded_text).split())


def is_junk(sample: Sample) -> bool:
    """Return whether the label stands for many unidentified people, as `-1` does.

    Market-1501 names its distractors `0000`. In other data sets, 0 is a person.
    """
    if sample.person.casefold().replace("\N{MINUS SIGN}", "-").removesuffix(".0") in _JUNK_LABELS:
        return True
    name = sample.path.name
    return (
        not sample.person.strip("0") and name.startswith("0000") and bool(MARKET_NAME.match(name))
    )


def parse_crop_name(path: Path) -> Sample | None:
    """Return the labels in a file name such as `0002_c12s1_000451_03.jpg`, or in MSMT17's form."""
    match = _MARKET_STYLE_NAME.match(path.name) or MSMT_NAME.match(path.name)
    return Sample(path, str(int(match[1])), str(int(match[2]))) if match else None


def check_label_spellings(
    labels: Iterable[str], column: str, source: object, known_labels: Iterable[str] = ()
) -> None:
    """Raise if a new label differs from another only in case, separators or leading zeros.

    `known_labels` are already in use, so they are not checked against each other.
    """
    existing_labels = dict.fromkeys(known_labels)
    spellings = {_compute_spelling_key(label): label for label in existing_labels}
    for label in dict.fromkeys(labels):
        earlier_label = spellings.setdefault(_compute_spelling_key(label), label)
        if earlier_label != label and label not in existing_labels:
            raise CdpmError(
                f"{quote_path(source)}: {column} {label!r} differs from {earlier_label!r} only in "
                "case, separators or leading zeros. Use one spelling, or rename one of them."
            )


def _compute_spelling_key(label: str) -> str:
    text = unicodedata.normalize("NFKC", label).casefold()
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    visible_text = "".join(
        character for character in text if unicodedata.category(character) != "Cf"
    )
    words = " ".join(visible_text.replace("_", " ").split())
    return words.removesuffix(".0").lstrip("0") or label[:1]
