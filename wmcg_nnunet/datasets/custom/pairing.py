"""Groups the items of a source directory into cases, by their paths and their DICOM references."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from wmcg_nnunet.datasets.checks.problems import Problem
from wmcg_nnunet.datasets.custom.case_list import CaseEntry, LabelSource
from wmcg_nnunet.datasets.custom.inventory import SUBSET_TOKEN, Inventory, SourceItem
from wmcg_nnunet.datasets.custom.names import extract_channel, is_generic_token, split_tokens
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.channel_names import MAX_CHANNEL_COUNT, split_channel_number
from wmcg_nnunet.images.files import SUFFIX
from wmcg_nnunet.images.slicer_reader import get_case_name
from wmcg_nnunet.results.models import MODALITIES
from wmcg_nnunet.results.splits import UPSTREAM_FOLD_COUNT

# The first group is the part of a case's tokens that identifies its patient.
PATIENT_PATTERNS = (
    r"((?:.*? )?(?:sub|subj|subject|patient|pat|pt|p) \d+)",
    r"(.*?\d+) (?:visit|ses|session|study|tp|timepoint|frame|baseline|follow|followup|fu|pre|post)\b",
    r"(.+?) (?:(?:visit|session|study|timepoint) \d+|baseline|follow ?up)$",
)
TEST_TOKENS = {"ts", "test", "testing"}
MAX_LISTED_MASKS = 4  # more masks are listed in the case list by their directory

Key = tuple[str, ...]


@dataclass(frozen=True)
class _ParsedItem:
    """An item with the tokens that identify its case. Words such as "images" and the channel's name are removed."""

    item: SourceItem
    directory_keys: tuple[Key, ...]
    stem_key: Key  # without the tokens that repeat a directory's
    name_parts: tuple[str, ...]
    channel: int | None
    is_test: bool

    @property
    def key(self) -> Key:
        return (*(token for key in self.directory_keys for token in key), *self.stem_key)

    @property
    def dicom_patient(self) -> str:
        identity = self.item.identity
        return (identity.patient_id or identity.patient_name) if identity else ""


@dataclass(eq=False)
class _Case:
    images: list[_ParsedItem]
    labels: list[SourceItem] = field(default_factory=list)

    @property
    def first(self) -> _ParsedItem:
        return self.images[0]


def _find_modality(channel: str) -> str | None:
    return next((code for code, pattern in MODALITIES.items() if re.fullmatch(pattern, channel, re.I)), None)


def _contains(key: Key, part: Key) -> bool:
    """Return whether `key` is `part`, or adds a prefix or suffix to it that does not continue a case number."""
    has_prefix = key[: len(part)] == part and not "".join(key[len(part) :][:1]).isdigit()
    has_suffix = key[-len(part) :] == part and not "".join(key[: -len(part)][-1:]).isdigit()
    return bool(part) and (has_prefix or has_suffix)


@dataclass(frozen=True)
class _PathParser:
    root: Path
    channels: Sequence[str]
    numbered_directories: frozenset[Path]  # in which _0000 is a channel number

    def _parse_component(self, component: str) -> tuple[int | None, Key]:
        channel, remainder = extract_channel(component, self.channels)
        modality_tokens = () if "CT" in map(_find_modality, self.channels) else ("mr", "mri")
        tokens = split_tokens(remainder)
        return channel, tuple(token for token in tokens if not is_generic_token(token) and token not in modality_tokens)

    def _find_series_channel(self, item: SourceItem) -> int | None:
        if item.identity is None:
            return None
        channel, _ = extract_channel(item.identity.description, self.channels)
        modalities = list(map(_find_modality, self.channels))
        is_unique = modalities.count(item.identity.modality) == 1
        return modalities.index(item.identity.modality) if channel is None and is_unique else channel

    def parse(self, item: SourceItem) -> _ParsedItem:
        components = list(item.path.relative_to(self.root).parts) or [""]
        channel = None
        if SUFFIX.search(item.path.name):
            components[-1] = get_case_name(item.path)
            stem, number = split_channel_number(components[-1])
            if not item.is_label and number is not None and item.path.parent in self.numbered_directories:
                components[-1] = stem
                channel = number
        keys: list[Key] = []
        name_parts = []
        for component in components:
            component_channel, key = self._parse_component(component)
            if component_channel is not None and item.path.parent not in self.numbered_directories:
                channel = component_channel
            for outer_key in filter(None, keys):
                key = key[len(outer_key) :] if key[: len(outer_key)] == outer_key else key
            keys.append(key)
            if not all(map(SUBSET_TOKEN.fullmatch, key)):
                name_parts.append(extract_channel(component, self.channels)[1] if len(self.channels) > 1 else component)
        channel = self._find_series_channel(item) if channel is None else channel
        directory_keys = tuple(filter(None, keys[:-1]))
        is_test = any(map(TEST_TOKENS.issuperset, directory_keys))
        return _ParsedItem(item, directory_keys, keys[-1], tuple(name_parts), channel, is_test)


def _find_numbered_directories(items: list[SourceItem], root: Path) -> frozenset[Path]:
    """Return the directories whose images end in channel numbers, as opposed to case numbers that labels share."""
    label_names = {
        tuple(split_tokens(name))
        for item in items
        if item.is_label
        for name in (get_case_name(item.path), *item.path.relative_to(root).parent.parts)
    }
    numbers = defaultdict(list)
    for item in items:
        stem = get_case_name(item.path)
        number = split_channel_number(stem)[1]
        if not item.is_label and number is not None and SUFFIX.search(item.path.name):
            numbers[item.path.parent].append(MAX_CHANNEL_COUNT if tuple(split_tokens(stem)) in label_names else number)
    return frozenset(path for path, values in numbers.items() if min(values) == 0 and max(values) < MAX_CHANNEL_COUNT)


def _group_channels(images: list[_ParsedItem], channel_count: int) -> list[_Case]:
    """Group images by key. Channels such as T1_mprage and T2_tse have different keys, and share only a directory."""
    groups = defaultdict(list)
    for image in images:
        groups[image.key].append(image)
    cases = []
    incomplete = defaultdict(list)
    for group in groups.values():
        if channel_count == 1 or len(group) >= channel_count or group[0].channel is None:
            cases.append(_Case(group))
        else:
            incomplete[group[0].directory_keys, group[0].dicom_patient].append(group)
    for (directory_keys, patient), partial_groups in incomplete.items():
        members = [image for group in partial_groups for image in group]
        if (directory_keys or patient) and sorted(image.channel or 0 for image in members) == [*range(channel_count)]:
            cases.append(_Case([replace(image, stem_key=()) for image in members]))
        else:
            cases += map(_Case, partial_groups)
    return cases


def _match_by_reference(label: SourceItem, cases: list[_Case]) -> list[_Case]:
    """Return the cases with the series that a SEG or RTSTRUCT refers to, or else with its frame of reference."""
    for attribute in ("series_uids", "frame_uids"):
        uids: frozenset[str] = getattr(label.identity, attribute, frozenset())
        matches = [
            case
            for case in cases
            if any(uids & getattr(image.item.identity, attribute, set()) for image in case.images)
        ]
        if matches:
            # Copies of a series have the same UID.
            lengths = [len(os.path.commonpath([label.path, case.first.item.path])) for case in matches]
            return [case for case, length in zip(matches, lengths, strict=True) if length == max(lengths)]
    return []


class _LabelMatcher:
    def __init__(self, cases: list[_Case]) -> None:
        self._cases = cases
        self._by_key: dict[Key, list[_Case]] = defaultdict(list)
        self._by_ancestor: dict[tuple[Key, ...], list[_Case]] = defaultdict(list)
        for case in cases:
            self._by_key[case.first.key].append(case)
            for depth in range(len(case.first.directory_keys) + 1):
                self._by_ancestor[case.first.directory_keys[:depth]].append(case)

    def _match_by_key(self, label: _ParsedItem) -> list[_Case]:
        """Return the cases with the longest key that starts the label's. The remainder names a structure."""
        key = label.key
        directory_length = len(key) - len(label.stem_key)
        for length in range(len(key), -1, -1):
            continues_number = length != directory_length and "".join(key[length : length + 1]).isdigit()
            if key[:length] in self._by_key and not continues_number:
                return self._by_key[key[:length]]
        return []

    def _match_by_directory(self, label: _ParsedItem) -> list[_Case]:
        """Choose among the cases in the nearest directory that has any, by their file names if there are several."""
        depth = len(label.directory_keys)
        while label.directory_keys[:depth] not in self._by_ancestor:
            depth -= 1
        candidates = self._by_ancestor[label.directory_keys[:depth]]
        label_keys = [*label.directory_keys[depth:], label.stem_key]
        matches = [
            case
            for case in candidates
            if any(_contains(key, case.first.stem_key or ("", *case.first.key)[-1:]) for key in label_keys)
        ]
        if matches:
            max_length = max(len(case.first.stem_key) for case in matches)
            return [case for case in matches if len(case.first.stem_key) == max_length]
        is_numbered = any(token.isdigit() for key in label_keys for token in key) and not label.item.identity
        has_numbered_files = any(
            token.isdigit() for case in candidates if not case.first.item.identity for token in case.first.stem_key
        )
        return [] if (is_numbered and has_numbered_files) or (depth == 0 and len(candidates) > 1) else candidates

    def match(self, label: _ParsedItem) -> list[_Case]:
        """Return the cases that `label` can belong to."""
        referenced = _match_by_reference(label.item, self._cases) if label.item.identity else []
        return referenced or self._match_by_key(label) or self._match_by_directory(label)


def _list_label_sources(labels: list[SourceItem], item_counts: Counter[Path]) -> Iterator[LabelSource]:
    """`item_counts` has the number of items at or below each directory."""
    paths_by_directory = defaultdict(list)
    for label in labels:
        paths_by_directory[label.path.parent].append(label.path)
    for directory, paths in paths_by_directory.items():
        is_whole_directory = len(paths) > MAX_LISTED_MASKS and len(paths) == item_counts[directory]
        yield from map(LabelSource, [directory] if is_whole_directory else paths)


def _identify_patients(cases: list[_Case]) -> list[str]:
    """Number the patients by DICOM header, by a name such as patient01, or by a directory above the cases."""
    parents = [case.first.directory_keys[: None if case.first.stem_key else -1] for case in cases]
    # A few such directories are rather sites or subsets.
    has_patient_directories = len(set(parents)) >= UPSTREAM_FOLD_COUNT
    numbers: dict[object, int] = {}
    patients = []
    for case, parent in zip(cases, parents, strict=True):
        text = " ".join(token for token in case.first.key if not SUBSET_TOKEN.fullmatch(token))
        prefixes = (match[1] for pattern in PATIENT_PATTERNS if (match := re.match(pattern, text)))
        key = case.first.dicom_patient or next(prefixes, parent if has_patient_directories else ())
        patients.append(f"patient_{numbers.setdefault(key, len(numbers) + 1):03}" if key else "")
    return patients


def _list_images(case: _Case, channel_count: int) -> tuple[tuple[Path, ...], ...]:
    paths = tuple(image.item.path for image in case.images)
    if channel_count == 1 or all(image.channel is None for image in case.images):
        return (paths,) * channel_count
    return tuple(
        tuple(image.item.path for image in case.images if image.channel == channel) for channel in range(channel_count)
    )


def _select_images(images: list[_ParsedItem], channels: Sequence[str], skipped: dict[Path, str]) -> list[_ParsedItem]:
    """Return the images that can be a channel, and add the others to `skipped`."""
    modalities = set(map(_find_modality, channels))
    has_named_channels = len(channels) > 1 and any(image.channel is not None for image in images)
    selected = []
    for image in images:
        modality = image.item.identity.modality if image.item.identity else ""
        if modality in MODALITIES and None not in modalities and modality not in modalities:
            skipped[image.item.path] = f"of the modality {modality}"
        elif has_named_channels and image.channel not in range(len(channels)):
            skipped[image.item.path] = f"not named as one of the channels {', '.join(channels)}"
        else:
            selected.append(image)
    return selected


def _skip_unlabeled_siblings(cases: list[_Case], skipped: dict[Path, str]) -> list[_Case]:
    """Remove the further scans in a labeled case's directory or of its DICOM patient, and add them to `skipped`."""
    labeled = [case.first for case in cases if case.labels]
    directories = {image.directory_keys for image in labeled if image.directory_keys and not image.stem_key}
    patients = {image.dicom_patient for image in labeled} - {""}
    kept = []
    for case in cases:
        if case.labels or not (case.first.directory_keys in directories or case.first.dicom_patient in patients):
            kept.append(case)
        else:
            skipped |= {image.item.path: "a further scan of a patient, without labels" for image in case.images}
    return kept


def _describe_skipped(skipped: dict[Path, str], root: Path) -> list[Problem]:
    paths_by_reason = defaultdict(list)
    for path, reason in skipped.items():
        paths_by_reason[reason].append(str(path.relative_to(root)))
    return [Problem(f"Skipped: {reason}.", tuple(paths), is_error=False) for reason, paths in paths_by_reason.items()]


def _create_unmatched_entries(unmatched: list[tuple[_ParsedItem, list[_Case]]]) -> list[CaseEntry]:
    """Return a row without images for the label files of each case that has no unique scan."""
    groups = defaultdict(list)
    for label, candidates in unmatched:
        is_numbered = any(map(str.isdigit, label.stem_key))
        groups[label.key if is_numbered or not label.directory_keys else label.directory_keys].append(
            (label, candidates)
        )
    entries = []
    for number, group in enumerate(groups.values(), 1):
        label, candidates = group[0]
        problem = f"No scan matches {label.item.path}."
        if candidates:
            paths = ", ".join(str(case.first.item.path) for case in candidates[:MAX_LISTED_MASKS])
            problem = f"The layout is ambiguous: {label.item.path} can belong to {len(candidates)} scans ({paths})."
        problem = label.item.problem or f"{problem} Enter its scan in the case list, or delete the row."
        labels = tuple(LabelSource(label.item.path) for label, _ in group)
        entries.append(CaseEntry(f"unmatched_{number}", "", (), labels, is_test=label.is_test, problem=problem))
    return entries


def _name_cases(cases: list[_Case]) -> Iterator[str]:
    """Join the components of each case's path, without the directories that all cases share."""
    paths = [case.first.name_parts[: None if case.first.stem_key else len(case.first.directory_keys)] for case in cases]
    while min(map(len, paths)) > 1 and len({parts[0] for parts in paths}) == 1:
        paths = [parts[1:] for parts in paths]
    for case, parts in zip(cases, paths, strict=True):
        has_dicom = any(item.identity for item in (*(image.item for image in case.images), *case.labels))
        yield "" if has_dicom else "_".join(parts)


def pair_items(inventory: Inventory, root: Path, channels: Sequence[str]) -> tuple[list[CaseEntry], list[Problem]]:
    """Return the cases in `inventory`, and warnings about the files that are in none.

    DICOM cases get no name, because their directories are often named after the patient.

    Raises:
        InputError: If there is no scan.
    """
    parser = _PathParser(root, channels, _find_numbered_directories(inventory.items, root))
    parsed = list(map(parser.parse, inventory.items))
    skipped = dict(inventory.skipped)
    images = _select_images([item for item in parsed if not item.item.is_label], channels, skipped)
    if not images:
        messages = [problem.format(MAX_LISTED_MASKS) for problem in _describe_skipped(skipped, root)]
        messages += [item.problem for item in inventory.items if item.problem][:MAX_LISTED_MASKS]
        summary = f"{root} holds no scan for --channels {','.join(channels)}, as NIfTI, NRRD, MetaImage or DICOM."
        raise InputError("\n".join([summary, *messages]))
    cases = _group_channels(images, len(channels))
    matcher = _LabelMatcher(cases)
    unmatched = []
    for label in (item for item in parsed if item.item.is_label):
        candidates = matcher.match(label)
        if len(candidates) == 1:
            candidates[0].labels.append(label.item)
        else:
            unmatched.append((label, candidates))
    cases = _skip_unlabeled_siblings(cases, skipped)

    item_counts = Counter(path for item in inventory.items for path in (item.path, *item.path.parents))
    # If every labeled case is in a directory such as "test data", that names the whole dataset.
    has_training_cases = any(case.labels and not case.first.is_test for case in cases)
    entries = []
    for case, name, patient in zip(cases, _name_cases(cases), _identify_patients(cases), strict=True):
        images_by_channel = _list_images(case, len(channels))
        labels = tuple(_list_label_sources(case.labels, item_counts))
        is_test = case.first.is_test and has_training_cases
        entries.append(CaseEntry(name, patient, images_by_channel, labels, is_test=is_test))
    return [*entries, *_create_unmatched_entries(unmatched)], _describe_skipped(skipped, root)
