"""Atomic file writes: a killed process or a full disk never leaves a partial file at the target path."""

import csv
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wmcg_nnunet.errors import InputError


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same suffixes, which replaces `path` if the block exits without an error.

    With `durable`, the file is flushed to disk before it is renamed.
    """
    temporary_path = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`."""
    for temporary_path in directory.glob(".partial-*"):
        temporary_path.unlink()


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_write(path, durable) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: object, durable: bool = True) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n", durable)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8 ({error}). Fix its syntax or encoding.") from None


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` under the keys of the first row. Text that a spreadsheet would evaluate is prefixed with "'"."""
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, rows[0]))
        writer.writerows(map(_escape_formula, row.values()) for row in rows)
