"""Uniform access to files on disk and to members of zip archives."""

import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import IO

from wmcg_nnunet.errors import InputError

MAX_UNPACKED_BYTES = 100 * 10**9
# zipfile reports a password and an unknown compression as RuntimeErrors.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def is_hidden_file(path: PurePath) -> bool:
    """Return whether the relative `path` is hidden, like the metadata that archivers and file browsers create."""
    return any(part.startswith(".") or part.upper() == "__MACOSX" for part in path.parts)


@lru_cache(4)
def _open_cached_zip(archive: Path, modification_time_ns: int) -> zipfile.ZipFile:
    """Open `archive`. `modification_time_ns` is part of the cache key, so a modified archive is reopened."""
    return zipfile.ZipFile(archive)


@contextmanager
def _open_zip(archive: Path) -> Iterator[zipfile.ZipFile]:
    try:
        yield _open_cached_zip(archive, archive.stat().st_mtime_ns)
    except ZIP_ERRORS as error:
        raise InputError(
            f"{archive} is truncated, encrypted or not a zip file ({error}). Download it again."
        ) from error


@dataclass(frozen=True)
class StoredFile:
    """The file at `path` or, if `member` is set, that member of the zip archive at `path`."""

    path: Path
    member: str = ""

    @property
    def member_path(self) -> PurePosixPath:
        """The relative path inside the archive, which is empty for a file on disk."""
        return PurePosixPath(self.member.replace("\\", "/").lstrip("/"))

    @property
    def virtual_path(self) -> Path:
        """The path that the file would have if its archive were a directory."""
        return self.path / self.member_path

    def __str__(self) -> str:
        return str(self.virtual_path)

    def open(self) -> IO[bytes]:
        if not self.member:
            return self.path.open("rb")
        with _open_zip(self.path) as archive:
            return archive.open(self.member)

    def get_size(self) -> int:
        if not self.member:
            return self.path.stat().st_size
        with _open_zip(self.path) as archive:
            return archive.getinfo(self.member).file_size


def list_members(archive: Path) -> list[StoredFile]:
    """Return the files in `archive`, except hidden ones. That also excludes names with "..", which escape it."""
    with _open_zip(archive) as zip_file:
        files = [StoredFile(archive, name) for name in sorted(zip_file.namelist()) if not name.endswith(("/", "\\"))]
    return [file for file in files if not is_hidden_file(file.member_path)]


def extract_files(
    files: list[StoredFile], directory: Path, get_name: Callable[[StoredFile], PurePath | str]
) -> list[Path]:
    """Extract each of `files`, the members of one archive, to `directory / get_name(file)`. Return those paths."""
    directory.mkdir(parents=True, exist_ok=True)
    total_bytes = sum(file.get_size() for file in files)
    free_bytes = shutil.disk_usage(directory).free
    if total_bytes > min(free_bytes, MAX_UNPACKED_BYTES):
        raise InputError(
            f"{files[0].path} unpacks to {total_bytes / 1e9:.1f} GB; the limit is {MAX_UNPACKED_BYTES / 1e9:.0f} GB "
            f"and {free_bytes / 1e9:.1f} GB are free. Extract it manually and pass the directory."
        )
    target_paths = [directory / get_name(file) for file in files]
    for file, target_path in zip(files, target_paths, strict=True):
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with _open_zip(file.path), file.open() as source, target_path.open("wb") as target:
            shutil.copyfileobj(source, target)
    return target_paths
