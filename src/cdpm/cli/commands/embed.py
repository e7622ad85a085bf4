"""Write the embeddings of crops to a file.

A .npy file holds the rows. A .npz file also holds their paths and the model's fingerprint.
"""

import argparse
from pathlib import Path

import numpy as np

from cdpm.cli.command import Report, add_engine_arguments, add_view_argument, create_embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.file_embedding import embed_files
from cdpm.runtime.files import write_atomically
from cdpm.runtime.image_discovery import gather_images
from cdpm.runtime.messages import quote_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="file or directory")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help=".npz or .npy")
    add_engine_arguments(parser)
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    output_path = arguments.out
    if output_path.suffix.lower() not in (".npy", ".npz"):
        raise CdpmError(
            f"--out is {quote_path(output_path)}. Give a path with the suffix .npz or .npy."
        )
    paths, embedder = gather_images(arguments.images), create_embedder(arguments)
    path_strings = [str(path) for path in paths]
    with (
        write_atomically(output_path, private=True) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        embeddings = np.empty((len(paths), embedder.dim), np.float32)
        row_count = 0
        for _, batch_embeddings in embed_files(embedder, paths, arguments.view):
            embeddings[row_count : row_count + len(batch_embeddings)] = batch_embeddings
            row_count += len(batch_embeddings)
        if output_path.suffix.lower() == ".npy":
            np.save(file, embeddings)
        else:
            np.savez(file, vectors=embeddings, paths=path_strings, identity=embedder.identity)
    empty_names = [path_strings[index] for index in np.flatnonzero(~embeddings.any(1))]
    text = f"Wrote {len(paths)} embeddings of length {embedder.dim} to {output_path}."
    if empty_names:
        text += (
            f" Rows are zero for {len(empty_names)} crops with no content (a sliver or one "
            f"flat colour), such as {quote_path(empty_names[0])}."
        )
    json_fields = {
        "out": output_path,
        "count": len(paths),
        "dim": embedder.dim,
        "paths": path_strings,
    }
    return Report(json_fields | {"empty": empty_names}, text)
