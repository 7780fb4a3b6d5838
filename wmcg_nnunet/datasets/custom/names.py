"""Compares the names of structures, files and directories, whatever their letter case and separators."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase

LABEL_WORD = re.compile(
    r"(label|labelmap|lbl|mask|seg|segm|segmentation|annotation|contour|structure|rtstruct|roi)s?|gt|ground|truth"
    r"|groundtruth|manual"
)
IMAGE_WORD = re.compile(r"(image|img|scan|volume|vol)s?|imaging")
FORMAT_WORD = re.compile(r"data|raw|nifti|nii|nrrd|dicom|dcm")


def get_name_key(name: str) -> str:
    """Return `name` in lower case without separators. Only one between digits remains, so 1_1 differs from 11."""
    text = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_.,()-]+", "", re.sub(r"(?<=\d)[\s_.,-]+(?=\d)", ":", text))


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `name` equals `pattern`, in which * stands for any text."""
    return fnmatchcase(get_name_key(name), re.sub(r"[?[]", r"[\g<0>]", get_name_key(pattern)))


def split_words(name: str) -> list[str]:
    """Split `name` at its separators only, so "T1ce" is one word."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name))


def split_tokens(name: str) -> list[str]:
    """Split `name` into lowercase words and numbers, also within camel case. Numbers lose their leading zeros."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", " ".join(split_words(name))).casefold()
    spaced = re.sub(r"\b(images|labels)(tr|ts)\b", r"\1 \2", spaced)
    return [token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d]+", spaced)]


def get_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts numbers by value, so that rib 2 precedes rib 10."""
    return [(len(token) if token.isdigit() else 0, token) for token in split_tokens(name)]


def extract_channel(name: str, channels: Sequence[str]) -> tuple[int | None, str]:
    """Return the index of the longest of `channels` that consists of words of `name`, and the other words."""
    words = split_words(name)
    keys = [get_name_key(channel) for channel in channels]
    spans = [(start, stop) for stop in range(len(words) + 1) for start in range(stop)]
    for start, stop in sorted(spans, key=lambda span: span[0] - span[1]):
        key = get_name_key(" ".join(words[start:stop]))
        if key in keys:
            return keys.index(key), "_".join(words[:start] + words[stop:])
    return None, name


def is_generic_token(token: str) -> bool:
    """Return whether `token` describes the type of a file, rather than a case or a structure."""
    return any(pattern.fullmatch(token) for pattern in (LABEL_WORD, IMAGE_WORD, FORMAT_WORD))
