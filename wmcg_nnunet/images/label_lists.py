"""Parses the names of label ids, from a dataset.json of nnU-Net or the Decathlon, or from --organs."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json

# From each label's name to its ids. An nnU-Net region has several ids.
LabelGroups = dict[str, list[int]]
MEAN_ROW_NAME = "mean of organs"  # as result files store it
BACKGROUND = "background"
IGNORE = "ignore"
MAX_LABEL = 2**15 - 1


@dataclass(frozen=True)
class LabelList:
    """The foreground labels and the ignore label of one dataset.json or of --organs."""

    label_groups: LabelGroups
    ignore_label: int | None
    source: str  # for error messages


def normalize_name(name: str) -> str:
    """Make names equal that differ only in letter case, or in spaces, hyphens and underscores between words."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that equals `name`, exactly if possible and otherwise after normalization."""
    matches = [candidate for candidate in candidates if normalize_name(candidate) == normalize_name(name)]
    return name if name in matches else next(iter(matches), None)


def parse_label(value: object) -> int | None:
    """Return the id of a value such as 4, 4.0 or "4", or None if `value` is not an id."""
    match = re.fullmatch(r"\s*([0-9]{1,5})(\.0*)?\s*", str(value))
    return int(match[1]) if match and int(match[1]) <= MAX_LABEL else None


def _build_label_list(entries: Iterable[tuple[str, object]], source: str) -> LabelList:
    """Build a label list from (name, id or ids) pairs. The ids of a repeated name are merged."""
    label_groups: LabelGroups = {}
    for name, value in entries:
        parsed = [parse_label(part) for part in (value if isinstance(value, list) else [value])]
        labels = [label for label in parsed if label is not None]
        if not labels or len(labels) != len(parsed):
            raise InputError(f"{source} gives {name!r} the id {value!r}. Use integers from 0 to {MAX_LABEL}.")
        if set(labels) == {0}:  # the background, under any name
            continue
        if 0 in labels or normalize_name(name) == BACKGROUND:
            raise InputError(f"{source} gives {name!r} the id {value!r}. The background, and nothing else, must be 0.")
        if normalize_name(name) in ("", MEAN_ROW_NAME):
            raise InputError(f"{source} gives the id {value!r} the reserved name {name!r}. Rename it.")
        key = IGNORE if normalize_name(name) == IGNORE else name.strip()
        label_groups[key] = list(dict.fromkeys([*label_groups.get(key, ()), *labels]))
    ignore_labels = label_groups.pop(IGNORE, [])
    if len(ignore_labels) > 1 or any(set(ignore_labels) & set(labels) for labels in label_groups.values()):
        raise InputError(
            f"{source} gives {IGNORE!r} the ids {ignore_labels}. It must be one id that no other label has."
        )
    if not label_groups:
        raise InputError(f"{source} has no foreground label. Add one, such as spleen with the id 1.")
    return LabelList(label_groups, next(iter(ignore_labels), None), source)


def find_label_list(directories: Iterable[Path]) -> LabelList | None:
    """Return the list of the first dataset.json in `directories` that has one. Other tools use that file name too."""
    for path in (directory / "dataset.json" for directory in directories):
        content = read_json(path) if path.is_file() else None
        if isinstance(content, dict) and "labels" in content:
            return read_label_list(path)
    return None


def read_label_list(path: Path) -> LabelList:
    """Read "labels" as name to id (nnU-Net v2), or as id to name (the Decathlon and nnU-Net v1)."""
    content = read_json(path)
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, dict):
        raise InputError(f'{path} has no label names. It needs an entry such as "labels": {{"spleen": 1}}.')
    keys_with_name_values = [
        key for key, value in labels.items() if isinstance(value, str) and parse_label(value) is None
    ]
    if any(parse_label(key) is not None for key in keys_with_name_values):
        return _build_label_list([(str(name), label) for label, name in labels.items()], str(path))
    return _build_label_list(labels.items(), str(path))


def parse_label_selection(texts: Sequence[str]) -> LabelList | None:
    """Parse the values of --organs: one JSON file, or any number of lists such as "spleen=1,kidneys=2+3"."""
    if not texts:
        return None
    if len(texts) == 1 and texts[0].lower().endswith(".json"):
        return read_label_list(Path(texts[0]))
    entries: dict[str, list[str]] = {}
    for part in filter(str.strip, ",".join(texts).split(",")):
        name, _, labels = part.rpartition("=")
        if not name.strip() or find_name(name, entries) is not None:
            raise InputError(
                f"--organs takes one dataset.json, or distinct names such as spleen=1,kidneys=2+3, got {part!r}."
            )
        entries[name] = labels.split("+")
    return _build_label_list(entries.items(), "--organs")
