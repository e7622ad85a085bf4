"""Score a model and its peers on VIPeR, PRID, GRID, i-LIDS and WARD."""

import argparse
from pathlib import Path

from cdpm.benchmarks.accuracy.unseen_cameras import (
    DIRECTORY_NAMES,
    EmbedFunction,
    measure_unseen_cameras,
)
from cdpm.benchmarks.peers import find_peers
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_model_argument,
    create_embedder,
    format_table,
)

COLUMNS = {
    "viper_rank1": "VIPeR",
    "prid_rank1": "PRID",
    "grid_rank1": "GRID",
    "ilids_rank1": "i-LIDS",
    "mean_rank1": "mean rank-1",
    "ward_map": "WARD's mAP",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    names = ", ".join(DIRECTORY_NAMES.values())
    parser.add_argument(
        "--data", required=True, type=Path, metavar="DIR", help=f"it contains {names}"
    )
    parser.add_argument("--sets", nargs="+", choices=DIRECTORY_NAMES, default=list(DIRECTORY_NAMES))
    parser.add_argument(
        "--peers", nargs="+", default=[], metavar="PATH", help="peers' model files or directories"
    )
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    peers = find_peers(arguments.peers)
    with create_embedder(arguments) as embedder:
        models: dict[str, EmbedFunction] = {"cdpm": embedder.embed}
        models |= {peer.name: peer.embed for peer in peers}
        results = measure_unseen_cameras(models, arguments.data.expanduser(), arguments.sets)
    keys = [key for key in COLUMNS if key in results["cdpm"]]
    rows = [[name, *(f"{row[key]:.1f}" for key in keys)] for name, row in results.items()]
    data = {"models": results, "backend": embedder.backend, "precision": embedder.precision}
    return Report(data, format_table(["model", *(COLUMNS[key] for key in keys)], rows))
