"""The public data sets, each in its authors' layout and with its protocol's split."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.labels import DUKE_NAME, MARKET_NAME, MSMT_NAME, parse_crop_name
from cdpm.runtime.evaluation.samples import Dataset, Sample, Split
from cdpm.runtime.evaluation.tables import read_text
from cdpm.runtime.image_discovery import find_images, list_subdirectories
from cdpm.runtime.messages import quote_path

log = logging.getLogger("cdpm")
TERMS = {
    "market1501": (
        "Trained on Market-1501 (Zheng et al., 2015), which is for research only: "
        "it may not be passed on or used commercially."
    ),
    "dukemtmc": "Trained on DukeMTMC-reID (Ristani et al., 2016), which its authors withdrew.",
    "cuhk03": "Trained on CUHK03 (Li et al., 2014), which is for research only.",
    "msmt17": "Trained on MSMT17 (Wei et al., 2018), which is for research only.",
    "viper": "Trained on VIPeR (Gray, Brennan and Tao, 2007), whose terms apply.",
    "prid2011": "Trained on PRID 2011 (Hirzer et al., 2011), whose terms apply.",
    "cuhk01": "Trained on CUHK01 (Li, Zhao and Wang, 2012), which is for research only.",
    "ilids": "Trained on i-LIDS (Zheng, Gong and Xiang, 2009), whose terms apply.",
}
OWN_TERMS = "Trained on its owner's data, whose terms apply."
CUHK03_NAMES = ("cuhk03-detected", "cuhk03-labeled")
PUBLIC_DATASET_NAMES = (*(name for name in TERMS if name != "cuhk03"), *CUHK03_NAMES)
_TRAINING_CROP_COUNTS = {
    "market1501": (12936,),
    "dukemtmc": (16522,),
    "cuhk03": (7365, 7368),
    "msmt17": (30248, 32621),
}
PRID_SHARED_PERSON_COUNT = 200
"""Only PRID's first 200 numbers denote the same person in both cameras."""
_ARCHIVE_DIRECTORY = re.compile(
    r"market|duke|cuhk|msmt|viper|prid|i-?lids|single_shot|campus|persons|detected|labell?ed"
)


def read_public_dataset(directory: Path, split: Split) -> Dataset | None:
    """Return the public data set in `directory`, or `None` if its layout is not one of theirs."""
    dataset = _detect_and_read(directory, split)
    if not (dataset and dataset.all_samples):
        return None
    return replace(dataset, is_public=dataset.terms != OWN_TERMS)


def _detect_and_read(directory: Path, split: Split) -> Dataset | None:
    subdirectories = list_subdirectories(directory)
    if "bounding_box_train" in subdirectories or "bounding_box_test" in subdirectories:
        return _read_market_layout(directory, subdirectories)
    if "cam_a" in subdirectories and "cam_b" in subdirectories:
        return _read_two_cameras(subdirectories, split)
    if dataset := _read_msmt17(directory, subdirectories):
        return dataset
    # Archives unpack into a directory of their own, beside other files.
    nested_datasets = {
        child: dataset
        for name, child in subdirectories.items()
        if _ARCHIVE_DIRECTORY.match(name) and (dataset := read_public_dataset(child, split))
    }
    if len(nested_datasets) > 1:
        directory_list = " and ".join(map(quote_path, nested_datasets))
        raise CdpmError(
            f"{quote_path(directory)} has several data sets: {directory_list}. Give one of them."
        )
    if nested_datasets:
        return next(iter(nested_datasets.values()))
    return None if subdirectories else _read_numbered_files(directory, split)


def _read_samples(
    directory: Path | None, parse_sample: Callable[[Path], Sample | None]
) -> list[Sample]:
    samples_by_path = {
        path: parse_sample(path) for path in (find_images(directory) if directory else [])
    }
    samples = list(filter(None, samples_by_path.values()))
    unparsed_paths = [path for path, sample in samples_by_path.items() if sample is None]
    if len(unparsed_paths) > len(samples):
        return []
    if unparsed_paths:
        log.warning(
            "Skipping %d images with other names, such as %s.",
            len(unparsed_paths),
            unparsed_paths[0],
        )
    return samples


def _read_market_layout(directory: Path, subdirectories: dict[str, Path]) -> Dataset:
    """Read Market-1501, DukeMTMC-reID, CUHK03's new protocol, or MSMT17 as toolkits repack it."""
    train, query, gallery, multi_query = (
        # The protocol ignores junk, which is -1.
        [s for s in _read_samples(subdirectories.get(name), parse_crop_name) if s.person != "-1"]
        for name in ("bounding_box_train", "query", "bounding_box_test", "gt_bbox")
    )
    family = _infer_family(train or gallery) or ("cuhk03" if _is_cuhk03_path(directory) else None)
    if all(any(sample.person == "0" for sample in samples) for samples in (train, gallery)):
        family, train = "msmt17", _prefix_training_people(train)
    elif not any(sample.person == "0" for sample in query):
        gallery = [
            replace(sample, person=sample.path.name, is_distractor=True)
            if sample.person == "0"
            else sample
            for sample in gallery
        ]
    name = family or compute_own_dataset_name(train)
    if family == "cuhk03":
        name += f"-{directory.resolve().name.lower()}"
    terms = get_market_style_terms(train or gallery, family)
    return Dataset(name, terms, train, query, gallery, multi_query=multi_query)


def _read_msmt17(directory: Path, subdirectories: dict[str, Path]) -> Dataset | None:
    """Read MSMT17, version 1 or 2. Without `list_query.txt`, each test crop queries the others."""
    train_directory, test_directory = (
        subdirectories.get(role) or subdirectories.get(f"mask_{role}_v2")
        for role in ("train", "test")
    )
    if not (test_directory and any(MSMT_NAME.match(p.name) for p in test_directory.glob("0000/*"))):
        return None
    train = _prefix_training_people(_read_samples(train_directory, parse_crop_name))
    query = gallery = _read_samples(test_directory, parse_crop_name)
    if (query_list := directory / "list_query.txt").exists():
        query_names = {Path(word).name for word in read_text(query_list).split()}
        query = [sample for sample in gallery if sample.path.name in query_names]
        gallery = [sample for sample in gallery if sample.path.name not in query_names]
    return Dataset("msmt17", TERMS["msmt17"], train, query, gallery)


def _prefix_training_people(samples: list[Sample]) -> list[Sample]:
    """MSMT17 numbers its training people and its test people separately, each from 0."""
    return [replace(sample, person=f"train-{sample.person}") for sample in samples]


def _is_cuhk03_path(directory: Path) -> bool:
    """CUHK03's file names, such as `0001_c1_1.png`, are too generic to identify it."""
    path = directory.resolve()
    variants = {path.parent / "detected", path.parent / "labeled"}
    has_both_variants = path in variants and all(map(Path.is_dir, variants))
    return has_both_variants or "cuhk03" in f"{path.parent.name}/{path.name}".lower()


def compute_own_dataset_name(train: list[Sample]) -> str:
    """Return the name of a user's data set: a digest of its training people's labels."""
    trained_people = "\n".join(sorted({sample.person for sample in train}))
    return f"own-{hashlib.sha256(trained_people.encode()).hexdigest()[:8]}"


def _infer_family(samples: list[Sample]) -> str | None:
    """Return the public data set that the file names, or CUHK03's crop count, indicate."""
    example_name = next(
        (sample.path.name for sample in samples if parse_crop_name(sample.path)), ""
    )
    patterns = {"market1501": MARKET_NAME, "dukemtmc": DUKE_NAME, "msmt17": MSMT_NAME}
    default_family = (
        "cuhk03" if example_name and len(samples) in _TRAINING_CROP_COUNTS["cuhk03"] else None
    )
    return next(
        (name for name, pattern in patterns.items() if pattern.match(example_name)), default_family
    )


def get_market_style_terms(samples: list[Sample], family: str | None = None) -> str:
    """Return the terms of crops with names in Market's style, which users' own may have too."""
    family = family or _infer_family(samples)
    if family is None:
        return OWN_TERMS
    if len(samples) in _TRAINING_CROP_COUNTS[family]:
        return TERMS[family]
    return (
        f"The data's own terms apply. If it is the set that its file names suggest: {TERMS[family]}"
    )


def _read_two_cameras(subdirectories: dict[str, Path], split: Split) -> Dataset | None:
    """Read VIPeR (`012_45.bmp`) or PRID 2011 (`person_0012.png`). Camera a queries camera b."""

    def read_camera(pattern: str, camera: str) -> list[Sample]:
        directory = subdirectories[f"cam_{camera}"]

        def parse_sample(path: Path) -> Sample | None:
            match = path.parent == directory and re.match(pattern, path.name, re.IGNORECASE)
            return Sample(path, str(int(match[1])), camera) if match else None

        return _read_samples(directory, parse_sample)

    name, (query, gallery) = "prid2011", (read_camera(r"person_(\d+)\.", c) for c in "ab")
    if query:
        query = [sample for sample in query if int(sample.person) <= PRID_SHARED_PERSON_COUNT]
    else:
        name, (query, gallery) = "viper", (read_camera(r"(\d+)_\d+\.", c) for c in "ab")
    return _split_at_random(name, query, gallery, split) if query and gallery else None


def _read_numbered_files(directory: Path, split: Split) -> Dataset | None:
    """Read CUHK01 or i-LIDS, where `0012003.png` is the third image of person 12."""

    def parse_sample(path: Path) -> Sample | None:
        match = re.match(r"(\d{4})(\d{3})\.", path.name)
        return Sample(path, str(int(match[1])), str(int(match[2]))) if match else None

    samples = _read_samples(directory, parse_sample)
    first_images = {sample.person: sample for sample in reversed(samples)}
    # Other seven-digit names, such as badge or frame numbers, do not restart for each person.
    shot_counts = Counter(sample.person for sample in samples)
    if (
        len(first_images) < 2
        or "0" in first_images
        or max(int(sample.camera) for sample in samples) > 2 * max(shot_counts.values())
    ):
        return None
    if set(shot_counts.values()) == {4}:
        samples_by_camera = defaultdict(list)
        for sample in samples:
            camera = "a" if int(sample.camera) <= 2 else "b"
            samples_by_camera[camera].append(replace(sample, camera=camera))
        return _split_at_random("cuhk01", samples_by_camera["a"], samples_by_camera["b"], split)
    # i-LIDS names no cameras. Each person's first image is the gallery, and the others query it.
    query = [sample for sample in samples if sample is not first_images[sample.person]]
    return _split_at_random("ilids", query, list(first_images.values())[::-1], split)


def _split_at_random(
    name: str, query: list[Sample], gallery: list[Sample], split: Split
) -> Dataset:
    """Train on half of the people who are in both `query` and `gallery`, seeded by `split`."""
    shared_people = sorted({s.person for s in query} & {s.person for s in gallery}, key=int)
    if split != "all":
        # RandomState, because NumPy guarantees that its stream will never change.
        shared_people = list(
            np.random.RandomState(split % 2**32).permutation(shared_people)[
                : len(shared_people) // 2
            ]
        )
    training_people = set(shared_people)
    train = [sample for sample in query + gallery if sample.person in training_people]
    if split != "all":
        query = [sample for sample in query if sample.person not in training_people]
        gallery = [sample for sample in gallery if sample.person not in training_people]
    return Dataset(name, TERMS[name], train, query, gallery, split)
