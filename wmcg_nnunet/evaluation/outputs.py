"""An output directory that replaces a file only if it wrote that file and the file is unedited."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write, write_csv, write_json, write_text
from wmcg_nnunet.inference.records import Record, RecordStore


class ResultWriter:
    """Checks all `file_names` on construction, so that a conflict stops the command before its work."""

    def __init__(self, directory: Path, file_names: Iterable[str]) -> None:
        self.directory = directory
        self._records = RecordStore(directory)
        self._check_replaceable(file_names)

    def _check_replaceable(self, file_names: Iterable[str]) -> None:
        existing = [name for name in file_names if (self.directory / name).exists()]
        conflicts = [name for name in existing if not self._records.is_unedited(name)]
        if conflicts:
            raise InputError(
                f"{self.directory} contains files that were edited, or that this command has no record of writing: "
                f"{', '.join(conflicts)}. Move or delete them, or choose another directory with --output."
            )

    def write_file(self, file_name: str, save: Callable[[Path], object]) -> None:
        path = self.directory / file_name
        with atomic_write(path) as temporary_path:
            save(temporary_path)
            self._check_replaceable([file_name])
            self._records.save(Record(file_name), temporary_path)

    def write_text(self, file_name: str, text: str) -> None:
        self.write_file(file_name, lambda path: write_text(path, text))

    def write_json(self, file_name: str, content: object) -> None:
        self.write_file(file_name, lambda path: write_json(path, content))

    def write_csv(self, file_name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Write `rows`. If `rows` is empty, remove the file of an earlier run."""
        if rows:
            self.write_file(file_name, lambda path: write_csv(path, [dict(row) for row in rows]))
        else:
            self._check_replaceable([file_name])
            (self.directory / file_name).unlink(missing_ok=True)
