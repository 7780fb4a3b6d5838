"""Keeps patient identifiers out of the dataset, and keeps each patient's scans in one fold."""

import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from scipy.cluster.hierarchy import DisjointSet

from wmcg_nnunet.datasets.custom.case_list import CaseEntry
from wmcg_nnunet.datasets.custom.messages import MessageLog
from wmcg_nnunet.datasets.custom.names import get_name_key, split_tokens, split_words
from wmcg_nnunet.images.dicom.identity import DicomIdentity
from wmcg_nnunet.results.splits import UPSTREAM_FOLD_COUNT, UPSTREAM_SEED, FoldCases

GENERATED_NAME = re.compile(r"case_\d{3,}")
MAX_NAME_LENGTH = 100
MIN_SUBSTRING_LENGTH = 4  # a shorter identifier counts only as a whole word


def _convert_to_ascii(text: str) -> str:
    return unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()


def _get_identifier_key(text: str) -> str:
    return "".join(split_words(_convert_to_ascii(text).lower())) or get_name_key(text)


def list_identifiers(identities: Iterable[DicomIdentity]) -> set[str]:
    """Return the patient ids, and the parts of the patient names."""
    texts = [text for item in identities for text in (item.patient_id, *re.split(r"[\^=,\s]+", item.patient_name))]
    return set(map(_get_identifier_key, texts)) - {""}


def contains_identifier(name: str, identifiers: Collection[str]) -> bool:
    key = _get_identifier_key(name)
    if GENERATED_NAME.fullmatch(name):
        return key in identifiers
    words = {key, *map(_get_identifier_key, split_words(name)), *split_tokens(name)}
    return any(item in key if len(item) >= MIN_SUBSTRING_LENGTH else item in words for item in identifiers)


def find_identifying_labels(
    identities_by_case: Sequence[Sequence[DicomIdentity]], labels_by_case: Sequence[Collection[str]]
) -> list[str]:
    """Return the labels that contain the name or id of a patient, and that no other patient has."""
    patients_by_label = defaultdict(set)
    candidates = set()
    for index, (identities, labels) in enumerate(zip(identities_by_case, labels_by_case, strict=True)):
        identifiers = {item for item in list_identifiers(identities) if len(item) > 2}
        candidates |= {label for label in labels if contains_identifier(label, identifiers)}
        for label in labels:
            patients_by_label[label].add(max((item.patient_id for item in identities), default="") or index)
    return sorted(label for label in candidates if len(patients_by_label[label]) == 1)


def assign_case_names(entries: Sequence[CaseEntry], identifiers: Collection[str], log: MessageLog) -> list[CaseEntry]:
    """Give each case a unique name of ASCII letters, digits, - and _. One that cannot keep its name is numbered."""
    names = [re.sub(r"[^A-Za-z0-9-]+", "_", _convert_to_ascii(entry.name)).strip("_-") for entry in entries]
    is_identifying = [contains_identifier(entry.name, identifiers) for entry in entries]
    # A spreadsheet would remove the leading zeros of a number.
    names = [f"case_{name}" if name.isdigit() else name for name in names]
    name_counts = Counter(map(str.lower, names))
    numbered_names = (f"case_{number:03}" for number in count(1))
    unused_names = (
        name for name in numbered_names if name not in name_counts and not contains_identifier(name, identifiers)
    )
    named_entries = []
    for entry, name, is_private in zip(entries, names, is_identifying, strict=True):
        is_valid = 0 < len(name) <= MAX_NAME_LENGTH and name_counts[name.lower()] == 1 and not is_private
        name = name if is_valid else next(unused_names)
        if entry.name and not is_valid:
            cause = "had a patient's name or id" if is_private else "was repeated, too long or without ASCII letters"
            log.add_warning(f"The case's name {cause}, and was replaced.", name)
        named_entries.append(replace(entry, name=name))
    return named_entries


def group_cases(
    entries: Sequence[CaseEntry],
    dicom_patients: Mapping[str, str],
    image_hashes: Mapping[str, Sequence[str]],
    log: MessageLog,
) -> list[list[str]]:
    """Return the groups of cases that share a patient or an image.

    Args:
        entries: The cases. Their `patient` takes precedence, since anonymizers can give all patients one id.
        dicom_patients: The PatientID of each case that has one, by case name.
        image_hashes: The hashes of each case's channels, by case name.
        log: Receives the warnings.
    """
    cases_by_patient = defaultdict(list)
    cases_by_dicom_patient = defaultdict(list)
    cases_by_hash = defaultdict(list)
    for entry in entries:
        cases_by_patient[tuple(split_tokens(entry.patient))].append(entry.name)
        cases_by_dicom_patient[dicom_patients.get(entry.name, "")].append(entry.name)
        for image_hash in set(image_hashes.get(entry.name, ())):
            cases_by_hash[image_hash].append(entry.name)
    without_patient = set(cases_by_patient.pop((), []))
    cases_by_dicom_patient.pop("", None)
    groups = DisjointSet(entry.name for entry in entries)
    shared = [*cases_by_patient.values(), *cases_by_hash.values()]
    shared += [names for names in cases_by_dicom_patient.values() if without_patient.intersection(names)]
    for names in shared:
        for name in names:
            groups.merge(names[0], name)

    for names in cases_by_hash.values():
        if len(names) > 1:
            log.add_warning(
                f"The same image as in {names[0]}. They stay in one fold; delete a duplicate row.", *names[1:]
            )
    for names in cases_by_dicom_patient.values():
        if not groups.subset(names[0]).issuperset(names):
            log.add_warning("These share a PatientID with a case that the case list gives to another patient.", *names)
    if unknown := [entry.name for entry in entries if entry.name in without_patient - dicom_patients.keys()]:
        message = "The column patient is empty, so each case counts as another patient. Fill it in if some are not."
        log.add_warning(message, *(unknown if len(unknown) < len(entries) else ()))
    return sorted(map(sorted, groups.subsets()))


def create_split(groups: Sequence[Sequence[str]], undrawn: Mapping[str, Sequence[str]]) -> list[FoldCases]:
    """Distribute `groups` of cases over up to five folds of similar size, with similar `undrawn` labels."""
    shuffled = random.Random(UPSTREAM_SEED).sample(groups, len(groups))
    folds: list[list[str]] = [[] for _ in range(min(UPSTREAM_FOLD_COUNT, len(groups)))]
    for group in sorted(shuffled, key=lambda group: (-len(group), list(undrawn.get(group[0], ())))):
        min(folds, key=len).extend(group)
    cases = {case for group in groups for case in group}
    return [{"train": sorted(cases - set(fold)), "val": sorted(fold)} for fold in folds]
