"""Caches the results of checks that read a file's voxels, so that a file is read again only after it changes."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, write_json

CACHE_NAME = ".wmcg_check_cache.json"


class FileResultCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: dict[str, Any] = {}
        self._is_modified = False
        with suppress(OSError, InputError):
            self._entries = read_json(directory / CACHE_NAME)

    def get_result(self, path: Path, quantity: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, which must depend only on the file at `path` and be serializable as JSON."""
        status = path.stat()
        key = f"{path.relative_to(self.directory).as_posix()}: {quantity}"
        version = [status.st_size, status.st_mtime_ns]
        if self._entries.get(key, {}).get("version") != version:
            self._entries[key] = {"version": version, "result": compute()}
            self._is_modified = True
        return self._entries[key]["result"]

    def save(self) -> None:
        if self._is_modified:
            # The directory may be read-only, and a mask with NaN values has no JSON form.
            with suppress(OSError, ValueError):
                write_json(self.directory / CACHE_NAME, self._entries, durable=False)
