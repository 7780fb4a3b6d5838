"""Writes each case's results, replacing only unedited predictions of the same scan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.files import atomic_write, write_csv
from wmcg_nnunet.images.files import read_labels
from wmcg_nnunet.images.finding import Case
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_array
from wmcg_nnunet.images.segments import describe_labels
from wmcg_nnunet.inference import summaries
from wmcg_nnunet.inference.measurements import compute_volume_rows, flatten_volume_rows, has_same_volumes
from wmcg_nnunet.inference.provenance import Identity
from wmcg_nnunet.inference.records import Record, RecordStore, VolumeRow
from wmcg_nnunet.inference.review.schema import Review
from wmcg_nnunet.inference.summaries import CASE_VOLUMES_PATTERN, OVERLAY_PATTERN, SUMMARY_FILES
from wmcg_nnunet.results.models import ModelDirectory

MASK_PATTERNS = {
    "nifti": "{}.nii.gz",
    "slicer": "{}.seg.nrrd",
    "dicom-seg": "{}.seg.dcm",
    "rtstruct": "{}.rtstruct.dcm",
}
DICOM_FORMATS = {"dicom-seg": "DICOM SEG", "rtstruct": "RTSTRUCT"}  # these refer to a source series
PROBABILITIES_PATTERN = "probabilities/{}.nii.gz"
UNKNOWN_IDENTITY = Identity()


def _save_nifti(image: nib.Nifti1Image, path: Path) -> None:
    # nibabel is many times slower for arrays that are not in Fortran order.
    nib.save(nib.Nifti1Image(np.asfortranarray(get_array(image)), image.affine, image.header), path)


class PredictionWriter:
    def __init__(
        self,
        directory: Path,
        model: ModelDirectory,
        formats: Sequence[str],
        probabilities: bool,
        model_identity: Identity = UNKNOWN_IDENTITY,
    ) -> None:
        if not formats or not set(formats) <= MASK_PATTERNS.keys():
            unknown = min(set(formats) - MASK_PATTERNS.keys(), default="")
            raise InputError(f"Unknown format {unknown!r}. {format_suggestion(unknown, MASK_PATTERNS)}")
        self.directory = directory
        self.model = model
        self.formats = formats
        self.probabilities = probabilities
        self.model_identity = model_identity
        self.records = RecordStore(directory)
        self.attempted_cases: set[str] = set()
        self.has_written = False
        with self.records.lock:
            for name in SUMMARY_FILES:
                self.records.require_replaceable(name)
            summaries.reserve_labels(self.records, model.label_groups)

    def _is_outdated(self, name: str) -> bool:
        """Return whether `name` is an unedited result of another model, which would contradict the new mask."""
        record = self.records.find(name)
        is_other_model = record is not None and record.model.digest != self.model_identity.digest
        return is_other_model and self.records.is_unedited(name)

    def get_mask_names(self, case: Case) -> dict[str, str]:
        """Return the file name by format, for the requested formats and for outdated files in other formats."""
        names = {
            key: pattern.format(case.name)
            for key, pattern in MASK_PATTERNS.items()
            if key not in DICOM_FORMATS or case.series
        }
        return {key: name for key, name in names.items() if key in self.formats or self._is_outdated(name)}

    def needs_probabilities(self, case: Case) -> bool:
        return self.probabilities or self._is_outdated(PROBABILITIES_PATTERN.format(case.name))

    def _find_results(self, case: Case) -> list[Record]:
        """Return the records of the masks and probabilities that exist under the name of `case`."""
        names = [pattern.format(case.name) for pattern in (*MASK_PATTERNS.values(), PROBABILITIES_PATTERN)]
        return [record for record in map(self.records.find, names) if record]

    def check_replaceable(self, case: Case) -> None:
        """Refuse a case, before it is read, that would replace an edited file."""
        self.attempted_cases.add(case.name)
        if set(self.formats) <= DICOM_FORMATS.keys() and not case.series:
            raise InputError(
                f"The format {self.formats[0]} requires a DICOM series, and this scan is not one. Add another --format."
            )
        patterns = [OVERLAY_PATTERN, CASE_VOLUMES_PATTERN, *([PROBABILITIES_PATTERN] if self.probabilities else [])]
        for name in (*self.get_mask_names(case).values(), *(pattern.format(case.name) for pattern in patterns)):
            self.records.require_replaceable(name)

    def check_source(self, case: Case, source: Identity) -> None:
        """Refuse a case whose name is taken, in any format, by the results of another scan."""
        for record in self._find_results(case):
            if record.source.digest not in ("", source.digest):
                raise InputError(
                    f"{self.directory / record.name} belongs to another scan, which was read from "
                    f"{record.source.description}, so it was not overwritten. Choose another output directory, rename "
                    "this scan, or move that file."
                )

    def _check_unknown_sources(self, case: Case, mask: nib.Nifti1Image, volumes: list[VolumeRow]) -> None:
        """A result without a recorded source may be another patient's, unless the new `mask` reproduces it."""
        records = [record for record in self._find_results(case) if not record.source.digest]
        if not records:
            return
        path = self.directory / MASK_PATTERNS["nifti"].format(case.name)
        if path.exists() and all(has_same_volumes(record.volumes, volumes) for record in records if record.volumes):
            existing = read_labels(path)
            if not describe_geometry_mismatch(existing, mask) and np.array_equal(get_array(existing), get_array(mask)):
                return
        raise InputError(
            f"{self.directory / records[0].name} has no recorded source and may belong to another scan, so it was not "
            "overwritten. Choose another output directory, or move that file."
        )

    def _save_mask(self, format_name: str, case: Case, mask: nib.Nifti1Image, path: Path) -> None:
        """Write `mask` to `path`. Each format's library is imported on first use."""
        if format_name == "nifti":
            _save_nifti(mask, path)
        elif format_name == "slicer":
            from wmcg_nnunet.images.slicer import save_slicer_segmentation

            save_slicer_segmentation(path, mask, self.model.label_groups)
        elif format_name == "rtstruct" and case.series:
            from wmcg_nnunet.images.dicom.structure_set import save_structure_set

            save_structure_set(path, mask, case.series, self.model.label_groups)
        elif case.series:
            from wmcg_nnunet.images.dicom.segmentation import save_dicom_seg

            save_dicom_seg(path, mask, case.series, self.model.label_groups)

    def _stage_file(self, staging: ExitStack, name: str, save: Callable[[Path], object]) -> Path:
        """Write a temporary file, which replaces `name` when `staging` closes without an error."""
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        with ExitStack() as attempt:
            temporary_path = attempt.enter_context(atomic_write(path))
            save(temporary_path)
            staging.push(attempt.pop_all())
        return temporary_path

    def _prepare_replacement(self, case: Case, volumes: list[VolumeRow]) -> None:
        """Remove the tables whose rows are about to be outdated, so that a killed run leaves none."""
        if any(record.volumes not in ([], volumes) for record in self._find_results(case)):
            for name in (*SUMMARY_FILES, CASE_VOLUMES_PATTERN.format(case.name)):
                self.records.remove_if_unedited(name)

    def write(
        self,
        case: Case,
        scan: nib.Nifti1Image,
        mask: nib.Nifti1Image,
        probabilities: nib.Nifti1Image | None,
        source: Identity = UNKNOWN_IDENTITY,
        channels_by_name: Mapping[str, nib.Nifti1Image] | None = None,
        review: Review | None = None,
    ) -> list[Path]:
        """Write all files of `case` before any replaces an earlier one. Return the paths of the masks.

        Each of `channels_by_name` gets a column of mean intensities.
        """
        from wmcg_nnunet.images.overlay import save_overlay

        volumes = compute_volume_rows(case.name, mask, channels_by_name or {}, self.model.label_groups)
        mask_names = self.get_mask_names(case)
        label_names = describe_labels(self.model.label_groups)
        writers: dict[str, Callable[[Path], object]] = {
            CASE_VOLUMES_PATTERN.format(case.name): partial(write_csv, rows=flatten_volume_rows(volumes)),
            OVERLAY_PATTERN.format(case.name): lambda path: save_overlay(path, scan, mask, label_names, case.name),
        }
        if probabilities is not None:
            probabilities.set_data_dtype(np.uint16)  # nibabel scales them
            writers[PROBABILITIES_PATTERN.format(case.name)] = partial(_save_nifti, probabilities)
        writers |= {name: partial(self._save_mask, key, case, mask) for key, name in mask_names.items()}

        staged = {}
        dicom_names = {name for key, name in mask_names.items() if key in DICOM_FORMATS}
        dicom_errors = []
        with ExitStack() as staging:
            for name, save in writers.items():
                try:
                    staged[name] = self._stage_file(staging, name, save)
                except InputError as error:
                    # A series to which one DICOM format cannot refer still gets its other masks.
                    dicom_errors.append(error)
                    if name not in dicom_names or len(dicom_errors) == len(mask_names):
                        raise
            with self.records.lock:
                # Another run may have written here since the first checks.
                if not self.has_written:
                    summaries.reserve_labels(self.records, self.model.label_groups)
                self.check_replaceable(case)
                self.check_source(case, source)
                self._check_unknown_sources(case, mask, volumes)
                self._prepare_replacement(case, volumes)
                for name, temporary_path in staged.items():
                    rows = volumes if name in mask_names.values() else []
                    record = Record(name, [], rows, source, self.model_identity, review if rows else None)
                    self.records.save(record, temporary_path)
                staging.close()
                self.has_written = True
        if dicom_errors:
            raise dicom_errors[0]
        return [self.directory / name for name in mask_names.values()]

    def write_summaries(self) -> dict[str, Review]:
        """Rebuild the summary files from all masks in the directory, also of earlier runs. Return their reviews."""
        with self.records.lock:
            dataset_json = self.model.dataset_json if self.has_written else None
            return summaries.write_summaries(self.records, dataset_json, self.attempted_cases)
