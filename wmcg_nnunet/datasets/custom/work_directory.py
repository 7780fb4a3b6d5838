"""The directory of one conversion: its case list, its review page and its cache.

It is separate from the dataset, because the paths of the sources can identify patients.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from wmcg_nnunet.datasets.custom.case_list import CaseEntry, write_case_list
from wmcg_nnunet.datasets.custom.inventory import get_file_state
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, remove_partial_files, write_json
from wmcg_nnunet.results.locations import ROOTS, get_root

CONVERSIONS = "conversions"  # in nnUNet_raw


def link_file(source: Path, target: Path) -> None:
    """Create a hard link, or a copy on a file system that has none."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def _compute_file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _compute_tree_hash(directory: Path) -> str:
    """Hash the names, sizes and modification times of the files below `directory`, except hidden ones."""
    paths = [path for path in sorted(directory.rglob("[!.]*")) if path.is_file()]
    states = [(str(path.relative_to(directory)), get_file_state(path)) for path in paths]
    return hashlib.sha256(ascii(states).encode()).hexdigest()


@dataclass(frozen=True)
class WorkDirectory:
    dataset_id: int

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(get_root("nnUNet_raw")), CONVERSIONS, f"{self.dataset_id:03}")

    @property
    def case_list(self) -> Path:
        return self.path / "cases.csv"

    @property
    def review_page(self) -> Path:
        return self.path / "review.html"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def _read_state(self) -> dict[str, Any]:
        path = self.path / "state.json"
        return read_json(path) if path.is_file() else {}

    def _update_state(self, **entries: object) -> None:
        write_json(self.path / "state.json", self._read_state() | entries)

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".lock", timeout=0):
                yield
        except Timeout:
            raise InputError(f"Another process is converting the dataset {self.dataset_id}. Wait for it.") from None

    def find_replaceable_dataset(self) -> Path | None:
        """Return the dataset with this id, which must be an unchanged result of a conversion that nothing uses yet."""
        roots = [get_root(variable) for variable in ROOTS if os.environ.get(variable)]
        existing = [path for root in roots for path in root.glob(f"Dataset{self.dataset_id:03}*")]
        for path in existing:
            if path.parent != get_root("nnUNet_raw") or _compute_tree_hash(path) != self._read_state().get("dataset"):
                raise InputError(
                    f"{path} has the id {self.dataset_id}, and is not overwritten. Choose another --id, or remove it."
                )
        return next(iter(existing), None)

    def check_shares_image(self, dataset: Path, image_paths: Collection[Path]) -> None:
        """Refuse to replace a `dataset` that was converted from entirely other images."""
        if set(self._read_state().get("images", ())).isdisjoint(map(str, image_paths)):
            raise InputError(
                f"{dataset} was converted from other images, and is not overwritten. Choose another --id, or remove it."
            )

    def save_case_list(self, entries: Sequence[CaseEntry], channels: Sequence[str]) -> Path | None:
        """Write the case list. If the user edited the previous one, return the path to which that was moved."""
        backup = None
        if self.case_list.is_file() and _compute_file_hash(self.case_list) != self._read_state().get("case_list"):
            backups = (self.path / f"cases-edited-{number}.csv" for number in count(1))
            backup = self.case_list.rename(next(path for path in backups if not path.exists()))
        write_case_list(self.case_list, entries, channels)
        self._update_state(case_list=_compute_file_hash(self.case_list))
        return backup

    @contextmanager
    def create_dataset(self, target: Path, image_paths: Collection[Path]) -> Iterator[Path]:
        """Yield an empty directory that becomes `target` on success, in place of the previous conversion's dataset."""
        new_directory = self.path / "new_dataset"
        old_directory = self.path / "old_dataset"
        for directory in (new_directory, old_directory):
            shutil.rmtree(directory, ignore_errors=True)
        new_directory.mkdir()
        yield new_directory
        if previous := self.find_replaceable_dataset():
            previous.rename(old_directory)
        self._update_state(dataset=_compute_tree_hash(new_directory), images=list(map(str, image_paths)))
        new_directory.rename(target)
        shutil.rmtree(old_directory, ignore_errors=True)

    def prune_cache(self, used_paths: Collection[Path]) -> None:
        """Delete the cached masks and overlays that are not in `used_paths`, and the cases that have none there."""
        used_directories = {path.parent for path in used_paths}
        for directory in self.cache.iterdir():
            if directory not in used_directories:
                shutil.rmtree(directory, ignore_errors=True)
                continue
            remove_partial_files(directory)
            for path in (*directory.glob("mask-*"), *directory.glob("overlay-*")):
                if path not in used_paths:
                    path.unlink()
