"""Draw one of the paper's figures, for any model and any crops."""

import argparse
from itertools import batched, cycle
from pathlib import Path

import numpy as np
from PIL import Image

from cdpm.cli.charts import create_chart
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_view_argument,
    create_embedder,
    parse_positive,
)
from cdpm.cli.contact_sheet import GREEN, PART_COLOURS, RED, Tile, save_sheet
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.metrics import Protocol
from cdpm.runtime.evaluation.samples import (
    Dataset,
    read_evenly_spaced_crops,
    select_evenly_spaced_indices,
)
from cdpm.runtime.evaluation.scoring import EmbeddingCache
from cdpm.runtime.image_discovery import gather_images
from cdpm.runtime.preprocess.resize import Pixels

DEFAULT_CROP_COUNTS = {"parts": 24, "tsne": 250, "gradcam": 4, "matches": 6}
TILES_PER_ROW = 12
EXTRA = "train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("figure", choices=DEFAULT_CROP_COUNTS, help="Fig. 9, 11, 12 or 13")
    parser.add_argument("source", type=Path, help="a crop or a directory; for matches, a data set")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE")
    parser.add_argument("--count", type=parse_positive(int), help="how many crops, evenly spread")
    add_engine_arguments(parser)
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    figure, output_path = arguments.figure, arguments.out
    crop_count = arguments.count or DEFAULT_CROP_COUNTS[figure]
    if figure == "matches":
        dataset = read_dataset(arguments.source)
        save_sheet(
            draw_ranked_matches(create_embedder(arguments), dataset, crop_count), output_path
        )
        return Report({"out": output_path}, f"Wrote {output_path}.")
    paths = gather_images([arguments.source])
    paths = [paths[index] for index in select_evenly_spaced_indices(len(paths), crop_count)]
    if figure == "parts":
        bounds = create_embedder(arguments).locate_parts(paths, view=arguments.view)
        tiles = [
            Tile(path, path.name, parts=parts) for path, parts in zip(paths, bounds, strict=True)
        ]
        save_sheet([list(row) for row in batched(tiles, TILES_PER_ROW)], output_path)
    else:
        _draw_network_figure(arguments, paths)
    return Report({"out": output_path}, f"Wrote {output_path}.")


def draw_ranked_matches(
    embedder: Embedder, dataset: Dataset, query_count: int, match_count: int = 8
) -> list[list[Tile]]:
    """Each query, then its best matches: green for the same person, red for another."""
    if not dataset.query or not dataset.gallery:
        raise CdpmError(
            f"matches needs query and gallery crops, but the data set has {len(dataset.query)} and "
            f"{len(dataset.gallery)}. Give a data set with a test split."
        )
    embed_samples, gallery = EmbeddingCache(embedder), dataset.gallery
    queries = [
        dataset.query[index]
        for index in select_evenly_spaced_indices(len(dataset.query), query_count)
    ]
    protocol = Protocol.select(dataset.query, gallery)
    tile_rows = []
    for query, scores in zip(
        queries, embed_samples(queries) @ embed_samples(gallery).T, strict=True
    ):
        row = [Tile(query.path, f"query\n{query.person}")]
        for index in np.argsort(-scores):
            match = gallery[index]
            is_genuine = match.person == query.person
            if len(row) <= match_count and (
                not is_genuine or protocol.is_valid_match(match, query)
            ):
                caption = f"{scores[index]:.2f}\n{match.person}"
                row.append(Tile(match.path, caption, GREEN if is_genuine else RED))
        tile_rows.append(row)
    return tile_rows


def _draw_network_figure(arguments: argparse.Namespace, paths: list[Path]) -> None:
    from cdpm.training import figures
    from cdpm.training.models.checkpoint import load_checkpoint

    network = load_checkpoint(arguments.model).network()
    view = arguments.view and arguments.view.lower()
    if view not in (network.views or (None,)):
        hint = f"Give one of {', '.join(network.views)}." if network.views else "Omit --view."
        raise CdpmError(f"--view={arguments.view} is not a view of this model. {hint}")
    network = network.select_view(view)
    images = read_evenly_spaced_crops(paths, len(paths), network.config.size)
    if arguments.figure == "tsne":
        features = figures.compute_regressor_features(network, images)
        _plot_tsne(figures.compute_tsne(features), arguments.out)
    else:
        tile_rows = [_overlay_heat_maps(x, figures.compute_grad_cam(network, x)) for x in images]
        save_sheet(tile_rows, arguments.out)


def _plot_tsne(points: np.ndarray, path: Path) -> None:
    with create_chart(path) as axes:
        for number, (xy, color) in enumerate(zip(points.swapaxes(0, 1), cycle(PART_COLOURS)), 1):
            axes.scatter(xy[:, 0], xy[:, 1], s=8, color=color, label=f"regressor {number}")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        title = f"t-SNE of the regressors' features, {len(points)} crops"
        axes.set(title=title, xticks=[], yticks=[])


def _overlay_heat_maps(image: Pixels, heat_maps: np.ndarray) -> list[Tile]:
    from matplotlib import colormaps

    tiles = [Tile(Image.fromarray(image))]
    for number, heat_map in enumerate(heat_maps, 1):
        resized_map = Image.fromarray(heat_map).resize(image.shape[1::-1], Image.Resampling.BICUBIC)
        colors = colormaps["jet"](np.asarray(resized_map).clip(0, 1), bytes=True)[..., :3]
        tiles.append(Tile(Image.fromarray(image // 2 + colors // 2), f"part {number}"))
    return tiles
