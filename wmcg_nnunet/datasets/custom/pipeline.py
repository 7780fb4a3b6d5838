"""Runs the stages of a conversion. Each reports its problems to one log, so that one run lists them all."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from wmcg_nnunet.datasets.checks.problems import MAX_LISTED_CASES
from wmcg_nnunet.datasets.custom import dataset_files, patients, review
from wmcg_nnunet.datasets.custom.annotations import AnnotatedCase, StructureIdentifier
from wmcg_nnunet.datasets.custom.case_list import CaseEntry, read_case_list
from wmcg_nnunet.datasets.custom.drawn_labels import DrawnLabelResolver
from wmcg_nnunet.datasets.custom.inventory import create_inventory
from wmcg_nnunet.datasets.custom.label_files import LabelFile, list_label_files
from wmcg_nnunet.datasets.custom.label_scheme import LabelScheme, create_label_scheme
from wmcg_nnunet.datasets.custom.messages import MessageLog, format_count, format_names
from wmcg_nnunet.datasets.custom.pairing import pair_items
from wmcg_nnunet.datasets.custom.rules import StructureRules
from wmcg_nnunet.datasets.custom.similar_names import find_similar_names
from wmcg_nnunet.datasets.custom.staging import CaseRecord, CaseTask, MaskTask, stage_case, write_mask
from wmcg_nnunet.datasets.custom.work_directory import WorkDirectory
from wmcg_nnunet.datasets.custom.workers import run_stage
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import write_json
from wmcg_nnunet.images.dicom.identity import DicomIdentity, read_identity
from wmcg_nnunet.images.files import SUFFIX
from wmcg_nnunet.results.locations import ROOTS, get_root
from wmcg_nnunet.results.splits import SPLITS, UPSTREAM_FOLD_COUNT, FoldCases
from wmcg_nnunet.tables import Table

DEFAULT_NAME = "Custom"


@dataclass(frozen=True)
class ConversionResult:
    """The outcome of `convert_custom`."""

    directory: Path  # of the dataset
    case_list: Path
    review_page: Path
    training_cases: list[str]
    test_cases: list[str]
    label_table: Table
    warnings: list[str]


def _read_identities(record: CaseRecord) -> list[DicomIdentity]:
    """Read the patient's name and id on each run, so that the cache does not hold them."""
    label_paths = {item.path for item in record.structures if not SUFFIX.search(item.path.name)}
    identities = []
    for path in (*record.dicom_paths, *sorted(label_paths)):
        with suppress(InputError):  # the record has that error
            identities.append(read_identity(path))
    return identities


class Conversion:
    def __init__(
        self, target: Path, work: WorkDirectory, channels: list[str], rules: StructureRules, jobs: int
    ) -> None:
        self._target = target
        self._work = work
        self._channels = channels
        self._rules = rules
        self._jobs = jobs
        self._log = MessageLog()

    def _list_cases(self, source: Path) -> list[CaseEntry]:
        if not source.is_dir():
            entries, unused_columns = read_case_list(source, self._channels)
            if unused_columns:
                self._log.add_warning(f"The case list's columns {format_names(unused_columns)} are not used.")
            return entries
        excluded = [self._work.path.parent, *(get_root(variable) for variable in ROOTS if os.environ.get(variable))]
        excluded += get_root("nnUNet_raw").glob(f"Dataset{self._work.dataset_id:03}*")
        inventory = create_inventory(source, self._channels, [path.resolve() for path in excluded], self._jobs)
        entries, problems = pair_items(inventory, source, self._channels)
        for problem in problems:
            self._log.add(problem)
        return entries

    def _stage_cases(self, entries: list[CaseEntry]) -> tuple[list[CaseRecord], list[str]]:
        """Return the record of each case, and the names of the mask files that the rules drop."""
        files_by_case = list_label_files(entries, self._channels, self._rules.value_names)
        names = {file.name for files in files_by_case for file in files} - {""}
        dropped_names = {name for name in names if self._rules.get_final_name(name) is None}

        def is_dropped(file: LabelFile, file_count: int) -> bool:
            # A single file or an NRRD file can turn out to hold other structures than its name gives.
            return file.name in dropped_names and file_count > 1 and file.path.suffix.lower() != ".nrrd"

        package_version = version("wmcg-nnunet")
        tasks = []
        for entry, files in zip(entries, files_by_case, strict=True):
            kept_files = tuple(file for file in files if not is_dropped(file, len(files)))
            if not entry.problem:
                tasks.append(
                    CaseTask(entry.images, kept_files, tuple(self._channels), self._work.cache, package_version)
                )
        staged = iter(run_stage(stage_case, tasks, "Reading cases", self._jobs))
        records = [
            CaseRecord(self._work.cache, [entry.problem]) if entry.problem else next(staged) for entry in entries
        ]
        return records, sorted(dropped_names)

    def _create_scheme(self, cases: list[AnnotatedCase], dropped_names: list[str]) -> LabelScheme:
        index = StructureIdentifier(cases, self._rules, self._log).identify(dropped_names)
        DrawnLabelResolver(cases, index, self._rules, self._log).resolve()
        scheme = create_label_scheme(cases, index, self._rules, self._log)
        for first, second in find_similar_names(list(scheme.groups), [case.listed_labels for case in cases]):
            self._log.add_warning(
                f"{first!r} and {second!r} have similar names. If they are one structure, pass --rename "
                f"'{second}={first}'."
            )
        return scheme

    def _check_privacy(self, cases: list[AnnotatedCase], identities: list[list[DicomIdentity]]) -> None:
        for name in patients.find_identifying_labels(identities, [case.listed_labels for case in cases]):
            self._log.add_error(f"The structure {name!r} is named after a patient. Use --rename or --drop.")
        dataset_name = self._target.name.partition("_")[2]
        if dataset_name != DEFAULT_NAME and patients.find_identifying_labels(identities, [[dataset_name]] * len(cases)):
            self._log.add_error("--name has a patient's name or id. Choose another.")

    def _check_subsets(self, cases: list[AnnotatedCase], scheme: LabelScheme) -> None:
        for case in cases:
            if not case.is_labeled and not case.entry.is_test and not case.record.errors:
                self._log.add_warning("No label is drawn, so the scan goes to imagesTs.", case.entry.name)
        if self._log.has_errors:  # the labels are incomplete
            return
        trained_names = {name for case in cases if case.is_training_case for name in case.drawn}
        if not trained_names:
            self._log.add_error("No training case has a label. Enter the label files in the case list.")
        elif untrained_names := [name for name in scheme.groups if name not in trained_names]:
            self._log.add_error(f"Only test cases have {format_names(untrained_names)}. Use --rename or --drop.")

    def _split_cases(
        self, cases: list[AnnotatedCase], identities: list[list[DicomIdentity]], scheme: LabelScheme
    ) -> list[FoldCases]:
        undrawn = {case.entry.name: scheme.list_undrawn_labels(case) for case in cases if case.is_training_case}
        dicom_patients = {
            case.entry.name: identity.patient_id or identity.patient_name
            for case, case_identities in zip(cases, identities, strict=True)
            for identity in case_identities[:1]
        }
        hashes = {case.entry.name: case.record.image_hashes for case in cases}
        groups = patients.group_cases([case.entry for case in cases], dicom_patients, hashes, self._log)
        training_groups = []
        for group in groups:
            if training_names := [name for name in group if name in undrawn]:
                training_groups.append(training_names)
                test_names = [case.entry.name for case in cases if case.entry.is_test and case.entry.name in group]
                if test_names:
                    self._log.add_warning(
                        "This test case shares its patient or image with a training case.", *test_names
                    )
        if len(training_groups) == 1 and len(undrawn) >= UPSTREAM_FOLD_COUNT:
            self._log.add_error(
                "All training cases are of one patient, so they cannot be split into folds. If an anonymizer gave "
                "them one PatientID, correct the case list's column patient."
            )
        elif len(training_groups) < UPSTREAM_FOLD_COUNT and not self._log.has_errors:
            patient_count = format_count(len(training_groups), "patient")
            outcome = "Each is one fold" if len(training_groups) > 1 else "Train the fold 'all'"
            self._log.add_warning(f"{UPSTREAM_FOLD_COUNT} folds need more than {patient_count}. {outcome}.")
        return patients.create_split(training_groups, undrawn) if len(training_groups) > 1 else []

    def _write_masks(self, cases: list[AnnotatedCase], scheme: LabelScheme) -> dict[str, MaskTask]:
        names_by_id = {label_id: name for name, label_id in scheme.ids.items()}
        tasks = [
            MaskTask(case.record, case.entry.name, scheme.assign_ids(case), names_by_id)
            for case in cases
            if case.record.combinations
        ]
        run_stage(write_mask, tasks, "Writing masks and overlays", self._jobs)
        return {task.name: task for task in tasks}

    def _write_page(self, cases: list[AnnotatedCase], masks: dict[str, MaskTask], scheme: LabelScheme) -> Table:
        """Return the page's table of labels."""
        page = self._work.review_page
        sections = review.create_sections(cases, masks, scheme, self._channels[0].lower() == "ct", page)
        label_table = review.build_label_table(scheme, sections)
        review.write_page(page, self._target.name, sections, label_table, self._log.problems)
        if outliers := [section.name for section in sections if section.outliers]:
            self._log.add_warning("An outlier in spacing, volume or intensity. See the review page.", *outliers)
        return label_table

    def _save_case_list(self, source: Path, entries: list[CaseEntry]) -> None:
        is_source = self._work.case_list.is_file() and self._work.case_list.samefile(source)
        if not is_source and (backup := self._work.save_case_list(entries, self._channels)):
            self._log.add_warning(
                f"The edited case list was not used, and is now {backup}. To use it, pass it as SOURCE."
            )

    def _format_errors(self) -> str:
        problems = self._log.problems
        error_count = format_count(sum(problem.is_error for problem in problems), "error")
        lines = [
            f"The dataset was not written, because of {error_count}.",
            *(f"{'ERROR' if item.is_error else 'WARNING'}: {item.format(MAX_LISTED_CASES)}" for item in problems),
            f"Review the cases in {self._work.review_page}",
            f"Correct the files or the options, or edit the case list {self._work.case_list} and pass it as SOURCE.",
            "The next run reads only the cases that have errors or have changed.",
        ]
        return "\n".join(lines)

    def run(self, source: Path) -> ConversionResult:
        previous_dataset = self._work.find_replaceable_dataset()
        entries = self._list_cases(source)
        image_paths = [path for entry in entries for path in entry.image_paths]
        if previous_dataset:
            self._work.check_shares_image(previous_dataset, image_paths)
        records, dropped_names = self._stage_cases(entries)
        identities = list(map(_read_identities, records))
        identifiers = patients.list_identifiers(identity for items in identities for identity in items)
        entries = patients.assign_case_names(entries, identifiers, self._log)
        self._save_case_list(source, entries)
        cases = list(map(AnnotatedCase, entries, records))
        for case in cases:
            for message in case.record.errors:
                self._log.add_error(message, case.entry.name)
            for message in case.record.warnings:
                self._log.add_warning(message, case.entry.name)

        scheme = self._create_scheme(cases, dropped_names)
        self._check_privacy(cases, identities)
        self._check_subsets(cases, scheme)
        split = self._split_cases(cases, identities, scheme)
        masks = self._write_masks(cases, scheme)
        label_table = self._write_page(cases, masks, scheme)
        if self._log.has_errors:
            raise InputError(self._format_errors())

        dataset_json = dataset_files.create_dataset_json(cases, self._channels, scheme, identifiers)
        with self._work.create_dataset(self._target, image_paths) as directory:
            for case in cases:
                dataset_files.write_case_files(directory, case, masks[case.entry.name].mask_path)
            dataset_files.write_descriptions(directory, cases, scheme, dataset_json)
            if split:
                write_json(directory / SPLITS, split)
        self._work.prune_cache({path for task in masks.values() for path in (task.mask_path, task.overlay_path)})
        return ConversionResult(
            self._target,
            self._work.case_list,
            self._work.review_page,
            training_cases=[case.entry.name for case in cases if case.is_training_case],
            test_cases=[case.entry.name for case in cases if not case.is_training_case],
            label_table=label_table,
            warnings=[problem.format(MAX_LISTED_CASES) for problem in self._log.problems],
        )
