"""The case list: a CSV with the name, patient, images and label files of each case, which users edit."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wmcg_nnunet.datasets.custom.names import extract_channel, get_name_key, is_generic_token, split_tokens, split_words
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import write_csv
from wmcg_nnunet.images.files import SUFFIX, remove_suffix

MAX_BYTES = 2**25
MAX_TITLE_LINES = 20
DELIMITERS = ",;\t"
# The headers of each column, after get_name_key.
COLUMN_PATTERNS = {
    "case": r"case(id|name)?|id|name",
    "patient": r"(patient|subject)(id|name)?",
    "images": r"(image|img|scan)s?(path|file)?s?",
    "labels": r"(label|mask|seg|segmentation)s?(path|file)?s?",
    "not_drawn": r"notdrawn|undrawn",
    "absent": r"absent",
    "subset": r"subset|split",
}
EXPONENT_NOTATION = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
IS_TEST_BY_SUBSET = {"": False, "train": False, "training": False, "test": True, "testing": True}


@dataclass(frozen=True)
class LabelSource:
    path: Path  # a file, or a directory of files
    name: str = ""  # of the structure, if the case list says that the file is its mask

    def format(self) -> str:
        return f"{self.name}={self.path}" if self.name else str(self.path)


@dataclass(frozen=True)
class CaseEntry:
    """One row of the case list. Its paths are absolute."""

    name: str
    patient: str
    # For each channel, its file or DICOM directory; none or several are an error. A 4D file is that of all channels.
    images: tuple[tuple[Path, ...], ...]
    labels: tuple[LabelSource, ...]
    not_drawn: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    is_test: bool = False
    problem: str = ""  # an error of the row itself

    @property
    def image_paths(self) -> list[Path]:
        return list(dict.fromkeys(path for paths in self.images for path in paths))


def write_case_list(path: Path, entries: Sequence[CaseEntry], channels: Sequence[str]) -> None:
    image_columns = [f"image_{channel}" for channel in channels] if len(channels) > 1 else ["images"]
    rows = []
    for entry in entries:
        image_cells = [" | ".join(map(str, paths)) for paths in entry.images] or [""] * len(channels)
        rows.append(
            {
                "case": entry.name,
                "patient": entry.patient,
                **dict(zip(image_columns, image_cells, strict=True)),
                "labels": " | ".join(label.format() for label in entry.labels),
                "not_drawn": " | ".join(entry.not_drawn),
                "absent": " | ".join(entry.absent),
                "subset": "test" if entry.is_test else "train",
            }
        )
    write_csv(path, rows)


def _identify_column(header: str, channels: Sequence[str]) -> str | int | None:
    """Return a key of COLUMN_PATTERNS, or the index of the channel that `header` names."""
    channel, remainder = extract_channel(header, channels)
    if channel is not None and re.fullmatch(f"({COLUMN_PATTERNS['images']}|path|file)?", get_name_key(remainder)):
        return channel
    return next(
        (name for name, pattern in COLUMN_PATTERNS.items() if re.fullmatch(pattern, get_name_key(header))), None
    )


def _read_rows(path: Path, channels: Sequence[str]) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of the header and of each later row that is not empty."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a case list.")
    try:
        text = path.read_text("utf-8-sig")
        for delimiter in DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
            for index, (_, cells) in enumerate(rows[:MAX_TITLE_LINES]):
                columns = {_identify_column(cell, channels) for cell in cells if len(cell) < 80} - {None}
                if len(columns) > 1 and not columns.isdisjoint(["images", *range(len(channels))]):
                    return rows[index:]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f'{path} is not a CSV file in UTF-8 ({error}). Save it as "CSV UTF-8".') from None
    raise InputError(
        f"{path} has no header row with the columns case, patient, images and labels. In place of images, each of "
        f"--channels {','.join(channels)} can have a column of its name."
    )


@dataclass(frozen=True)
class _RowParser:
    directory: Path  # which relative paths start from
    channels: Sequence[str]
    headers: list[str]
    columns: list[str | int | None]

    def _resolve_path(self, text: str) -> Path:
        """Windows writes backslashes, its "Copy as path" adds quotes, and macOS decomposes accented letters."""
        posix_text = text.strip("\"'").replace("\\", "/")
        spellings = text, posix_text, unicodedata.normalize("NFC", posix_text), unicodedata.normalize("NFD", posix_text)
        paths = [Path(os.path.abspath(self.directory / os.path.expanduser(spelling))) for spelling in spellings]
        return next(filter(os.path.exists, paths), paths[1])

    def _split_paths(self, cell: str) -> list[str]:
        """Split at |, semicolons and line breaks, except within the name of an existing file."""
        parts = [cell]
        for separators in (r"[|\n]", ";"):
            parts = [
                item.strip()
                for part in parts
                for item in ([part] if os.path.exists(self._resolve_path(part)) else re.split(separators, part))
            ]
        return list(filter(None, parts))

    def _parse_label(self, text: str) -> LabelSource:
        name, separator, path = text.partition("=")
        if separator and not re.search(r"[/\\]", name) and not os.path.exists(self._resolve_path(text)):
            return LabelSource(self._resolve_path(path.strip()), name.strip())
        return LabelSource(self._resolve_path(text))

    def _parse_images(self, cells: dict[str | int | None, str]) -> tuple[tuple[Path, ...], ...]:
        channel_count = len(self.channels)
        if not cells.get("images"):
            texts = [self._split_paths(cells.get(channel, "")) for channel in range(channel_count)]
            return tuple(tuple(map(self._resolve_path, channel_texts)) for channel_texts in texts)
        paths = tuple(map(self._resolve_path, self._split_paths(cells["images"])))
        if len(paths) != channel_count:
            return (paths,) * channel_count
        named_channels = [extract_channel(remove_suffix(path.name), self.channels)[0] for path in paths]
        order = named_channels if set(named_channels) == set(range(channel_count)) else list(range(channel_count))
        return tuple((paths[order.index(channel)],) for channel in range(channel_count))

    def _parse_mask_columns(self, row: list[str]) -> list[LabelSource]:
        """A column such as "mask_liver" has the masks of one structure."""
        labels = []
        for header, column, cell in zip(self.headers, self.columns, row, strict=False):
            if column is None and _is_mask_column(header):
                words = [
                    word for word in split_words(header) if not re.fullmatch(COLUMN_PATTERNS["labels"], word, re.I)
                ]
                labels += [LabelSource(self._resolve_path(text), "_".join(words)) for text in self._split_paths(cell)]
        return labels

    def _derive_case_name(self, paths: Sequence[Path]) -> str:
        """Return the name of a volume file, or that of its directory if it is a name such as ct or image."""
        if not paths or not SUFFIX.search(paths[0].name):
            return ""
        stem = remove_suffix(paths[0].name)
        is_generic = all(map(is_generic_token, split_tokens(extract_channel(stem, self.channels)[1])))
        return paths[0].parent.name if is_generic else stem

    def parse(self, line_number: int, row: list[str]) -> CaseEntry:
        # write_csv prefixes text that a spreadsheet would evaluate with an apostrophe.
        row = [re.sub(r"^'(?=[=+@-])", "", cell) for cell in row]
        cells = dict(zip(self.columns, row, strict=False))
        images = self._parse_images(cells)
        labels = [*map(self._parse_label, self._split_paths(cells.get("labels", ""))), *self._parse_mask_columns(row)]
        not_drawn, absent = (
            tuple(filter(None, map(str.strip, re.split(r"[|;,\n]", cells.get(column, "")))))
            for column in ("not_drawn", "absent")
        )
        subset = get_name_key(cells.get("subset", ""))
        name, patient = (re.sub(r"^(\d+)[.,]0+$", r"\1", cells.get(column, "")) for column in ("case", "patient"))
        problem = ""
        if any(row[len(self.headers) :]):
            problem = f"Line {line_number} has more cells than the header. Quote each cell that contains the delimiter."
        elif subset not in IS_TEST_BY_SUBSET:
            problem = f"Line {line_number} has the subset {subset!r}. Use train or test."
        elif not any(images):
            problem = f"Line {line_number} has no image. Enter its scan, or delete the row."
        elif rounded := list(filter(EXPONENT_NOTATION.fullmatch, [name, patient])):
            problem = f"Line {line_number} has the id {rounded[0]}, which a spreadsheet rounded. Enter it as text."
        is_test = IS_TEST_BY_SUBSET.get(subset, False)
        name = name or self._derive_case_name(images[0])
        return CaseEntry(name, patient, images, tuple(labels), not_drawn, absent, is_test, problem)


def _is_mask_column(header: str) -> bool:
    return any(re.fullmatch(COLUMN_PATTERNS["labels"], word, re.I) for word in split_words(header))


def _merge_rows(entries: list[CaseEntry]) -> list[CaseEntry]:
    """Merge the rows that differ only in their labels, as in a list with a row per mask."""
    merged: dict[CaseEntry, tuple[LabelSource, ...]] = {}
    for entry in entries:
        key = replace(entry, labels=())
        merged[key] = merged.get(key, ()) + entry.labels
    return [replace(entry, labels=labels) for entry, labels in merged.items()]


def read_case_list(path: Path, channels: Sequence[str]) -> tuple[list[CaseEntry], list[str]]:
    """Return the rows of the CSV at `path`, and the headers of its unused columns.

    Raises:
        InputError: If the file has no valid header or no row. An invalid row is returned with its `problem` set.
    """
    (_, headers), *rows = _read_rows(path, channels)
    columns = [_identify_column(header, channels) for header in headers]
    if repeated := [
        header
        for header, column in zip(headers, columns, strict=True)
        if column is not None and columns.count(column) > 1
    ]:
        raise InputError(f"The columns {', '.join(map(repr, repeated))} of {path} have the same role. Keep one.")
    if not rows:
        raise InputError(f"{path} has no row below its header.")
    unused = [index for index, header in enumerate(headers) if columns[index] is None and not _is_mask_column(header)]
    for index in unused:
        if any(SUFFIX.search(cell) for _, row in rows for cell in row[index : index + 1]):
            raise InputError(
                f"The column {headers[index]!r} of {path} lists files, but is not one of --channels "
                f"{','.join(channels)}. If they are masks, name it 'mask_{headers[index]}'. Otherwise, delete it."
            )
    parser = _RowParser(path.parent, channels, headers, columns)
    entries = [parser.parse(line_number, row) for line_number, row in rows if row != headers]
    return _merge_rows(entries), list(filter(None, (headers[index] for index in unused)))
