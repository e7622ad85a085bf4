"""Pairing the files of a directory with the gallery entries that were made from them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.gallery.sources import find_source_problem, looks_like_frame
from cdpm.runtime.preprocess.images import load_image

type _FileVersion = tuple[str, bytes]
"""A file's path, and the digest of its contents."""


class FileChanges:
    """Each mapping is from a listed file's path to entries, and no entry is in two of them."""

    def __init__(self, entries: Iterable[Entry], digests: Mapping[str, bytes]) -> None:
        versions: dict[_FileVersion, list[Entry]] = defaultdict(list)
        self._by_directory: dict[tuple[str, int], list[Entry]] = defaultdict(list)
        self._is_directory_in_use: dict[tuple[str, int], bool] = {}
        for entry in entries:
            if entry.source and entry.digest and entry.is_crop_file:
                versions[entry.source, entry.digest].append(entry)
                self._by_directory[_get_directory_key(entry)].append(entry)
        self.unchanged = {v[0]: versions.pop(v) for v in digests.items() if v in versions}
        """The entries that were made from this path and these contents."""
        new_digests = {path: d for path, d in digests.items() if path not in self.unchanged}
        self.relocated = {
            path: versions.pop(version)
            for path, version in _pair_by_digest(new_digests, versions).items()
            if _is_crop(versions[version], path)
        }
        """The entries that were made from this file, or from its original, at another path."""
        self.overwritten: dict[str, list[Entry]] = defaultdict(list)
        """The entries that were made from earlier contents of this path."""
        for (path, _), group in versions.items():
            self.overwritten[path] += group
        entries_by_digest = {
            group[0].digest: group[0]
            for group in (*self.relocated.values(), *self.unchanged.values())
        }
        self.duplicates = {
            path: entries_by_digest[digest]
            for path, digest in new_digests.items()
            if digest in entries_by_digest
            and path not in self.relocated
            and path not in self.overwritten
        }
        """The entry of another listed file with the same contents."""

    def get_replaced_ids(self, path: str) -> list[int]:
        entry_mappings = self.unchanged, self.relocated, self.overwritten
        return [entry.id for mapping in entry_mappings for entry in mapping.get(path, ())]

    def was_moved_from_active_directory(self, entry: Entry) -> bool:
        """Return whether the entry's file left a directory that keeps other crops of its person."""
        if find_source_problem(entry) is None:
            return False
        if (key := _get_directory_key(entry)) not in self._is_directory_in_use:
            problems = map(find_source_problem, self._by_directory[key])
            self._is_directory_in_use[key] = None in problems
        return self._is_directory_in_use[key]


def _get_directory_key(entry: Entry) -> tuple[str, int]:
    return os.path.dirname(entry.source or ""), entry.person_id


def _pair_by_digest(
    new_digests: Mapping[str, bytes], versions: Iterable[_FileVersion]
) -> dict[str, _FileVersion]:
    """Pair each of several identical files with the version whose path ends most like its own."""
    listed_digests = set(new_digests.values())
    candidates = [version for version in versions if version[1] in listed_digests]
    pairs: dict[str, _FileVersion] = {}
    for depth in (3, 2, 1, 0):
        paired_versions, unpaired_versions = set(pairs.values()), defaultdict(list)
        for path, digest in candidates:
            if (path, digest) not in paired_versions:
                unpaired_versions[digest, Path(path).parts[::-1][:depth]].append((path, digest))
        for path, digest in new_digests.items() if unpaired_versions else ():
            if path not in pairs and (
                matches := unpaired_versions[digest, Path(path).parts[::-1][:depth]]
            ):
                pairs[path] = matches.pop()
    return pairs


def _is_crop(entries: list[Entry], path: str) -> bool:
    """An embedding of the whole file must not replace that of one person in a frame."""
    if all(entry.whole for entry in entries) and len({entry.person_id for entry in entries}) == 1:
        return True
    try:
        return not looks_like_frame(entries, load_image(path)[0])
    except CdpmError:
        return False
