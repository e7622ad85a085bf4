"""The papers' own figures, quoted, and the training runs that each of their tables needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    title: str
    recipe: str
    quoted: dict[str, tuple[float | None, float | None]]
    """For each data set, the paper's rank-1 and mAP."""
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings that differ from the recipe's, by table of the recipe."""
    multi_query: bool = False


MARKET, DUKE = "market1501", "dukemtmc"
DETECTED, LABELED = "cuhk03-detected", "cuhk03-labeled"
_BASELINE = Row("Baseline", "pcb", {MARKET: (93.5, 81.9), DUKE: (86.0, 74.5)})
_CDPM = Row("CDPM", "cdpm", {MARKET: (95.2, 86.0), DUKE: (88.2, 77.5)})
_NOT_QUOTED: dict[str, Any] = {"viper": (None, None)}
_DML = Row("DML", "dml", _NOT_QUOTED)

TABLES = {
    "I": [
        Row("CDPM", "cdpm", {MARKET: (95.2, 86.0)}),
        Row("CDPM, multiple query", "cdpm", {MARKET: (96.4, 89.9)}, multi_query=True),
        Row("CDPM*", "cdpm-mgf", {MARKET: (95.9, 87.2)}),
        Row("CDPM*, multiple query", "cdpm-mgf", {MARKET: (97.0, 91.1)}, multi_query=True),
    ],
    "II": [
        Row("CDPM", "cdpm", {DUKE: (88.2, 77.5)}),
        Row("CDPM*", "cdpm-mgf", {DUKE: (90.1, 80.2)}),
    ],
    "III": [
        Row("CDPM", "cdpm", {DETECTED: (71.9, 67.0), LABELED: (75.8, 71.1)}),
        Row("CDPM*", "cdpm-mgf", {DETECTED: (78.8, 73.3), LABELED: (81.4, 77.5)}),
    ],
    "IV": [
        _BASELINE,
        Row("Baseline+V", "pcb-v", {MARKET: (94.6, 84.5), DUKE: (87.5, 76.1)}),
        Row("Baseline+V(G)", "pcb-vg", {MARKET: (93.7, 82.2), DUKE: (86.3, 74.9)}),
        Row("Baseline+H", "pcb-h", {MARKET: (94.7, 84.8), DUKE: (87.7, 76.7)}),
        Row("Baseline+H(G)", "pcb-hg", {MARKET: (94.0, 83.6), DUKE: (86.5, 75.4)}),
        _CDPM,
    ],
    "V": [
        _BASELINE,
        Row("Variant 1", "cdpm-variant1", {MARKET: (94.3, 85.4), DUKE: (87.4, 76.0)}),
        Row("Variant 2", "cdpm-variant2", {MARKET: (92.2, 80.7), DUKE: (84.9, 73.2)}),
        _CDPM,
    ],
    "dml": [Row("DML", "dml", {"viper": (34.4, None), "prid2011": (None, None)})],
    "dml-studies": [
        _DML,
        Row(
            "no mirroring",
            "dml",
            _NOT_QUOTED,
            {"model": {"mirror": False}, "augment": {"flip": 0.0}},
        ),
        Row("c = 1", "dml", _NOT_QUOTED, {"loss": {"negative_cost": 1.0}}),
        Row("Fisher criterion", "dml", _NOT_QUOTED, {"loss": {"pairs": "fisher"}}),
    ],
}

TABLE_SIX_COLUMNS = ("train", "part_detection", "feature_extraction", "total")
TABLE_SIX = {
    method: dict(zip(TABLE_SIX_COLUMNS, milliseconds, strict=True))
    for method, *milliseconds in (
        ("PCB", 11.7, None, 9.4, 9.4),
        ("MGN", 19.3, None, 16.9, 16.9),
        ("Spindle", 47.7, 26.7, 17.9, 44.6),
        ("PDC", 70.1, 45.6, 14.7, 60.3),
        ("CDPM", 39.4, 24.6, 9.6, 34.2),
    )
}
"""Milliseconds for one image, on the paper's GPU."""
