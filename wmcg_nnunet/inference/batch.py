"""Segments many scans in a pipeline: during one prediction, the next scan is read and the previous one is written."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import nibabel as nib
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.finding import Case, find_scans
from wmcg_nnunet.images.memory import InsufficientMemoryError
from wmcg_nnunet.inference.compatibility import get_channel_file_names, get_unique_channel_names
from wmcg_nnunet.inference.outputs import DICOM_FORMATS, PredictionWriter
from wmcg_nnunet.inference.predictor import PathLike, PredictionJob, Predictor
from wmcg_nnunet.inference.provenance import Identity, identify_scan
from wmcg_nnunet.inference.review.schema import Review
from wmcg_nnunet.inference.summaries import REVIEW_PAGE

MAX_PRINTED_CASES = 10


def _describe_error(error: BaseException) -> str:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return "The prediction ran out of memory. Crop the scan, or use a device with more memory."
    return str(error) if isinstance(error, InputError | OSError) else repr(error)


def _predict_cases(
    predictor: Predictor, cases: list[Case], writer: PredictionWriter, progress_bar: Progress
) -> Iterator[Future[list[Path]]]:
    """Yield a future for each of `cases`, in order, which holds the paths of its masks or its error."""

    def preprocess_case(case: Case) -> tuple[list[nib.Nifti1Image], PredictionJob, Identity]:
        writer.check_replaceable(case)
        with_probabilities = writer.needs_probabilities(case)
        channels = predictor.load_channels(case.get_readers(), with_probabilities)
        source = identify_scan(case, channels)
        writer.check_source(case, source)
        return channels, predictor.preprocess(channels, with_probabilities, with_review=True), source

    def update_progress(completed: int, total: int) -> None:
        progress_bar.update(task, completed=completed, total=total)

    def predict_case(
        case: Case, channels: list[nib.Nifti1Image], job: PredictionJob, source: Identity
    ) -> Future[list[Path]]:
        mask, probabilities = predictor.predict_preprocessed(job, update_progress)
        channels_by_name = dict(zip(get_unique_channel_names(predictor.model), channels, strict=True))
        results = job.scan, mask, probabilities, source, channels_by_name, job.review
        return write_executor.submit(writer.write, case, *results)

    task = progress_bar.add_task("")
    with ThreadPoolExecutor(1) as read_executor, ThreadPoolExecutor(1) as write_executor:
        next_read = read_executor.submit(preprocess_case, cases[0])
        previous_write = None
        for index, case in enumerate(cases):
            progress_bar.reset(task, description=f"{index + 1} of {len(cases)}: {case.name}")
            current_read = next_read
            if isinstance(current_read.exception(), InsufficientMemoryError) and previous_write:
                # The memory check ran while the previous scan was still loaded, so retry after it is written.
                wait([previous_write])
                current_read = read_executor.submit(preprocess_case, case)
                wait([current_read])
            if index + 1 < len(cases):
                next_read = read_executor.submit(preprocess_case, cases[index + 1])
            current_write: Future[list[Path]] = Future()
            try:
                current_write = predict_case(case, *current_read.result())
            except Exception as error:  # a failed scan must not stop the others
                # The original exception's traceback would keep the scan in memory.
                current_write.set_exception(InputError(_describe_error(error)))
            if previous_write:
                yield previous_write
            previous_write = current_write
        if previous_write:
            yield previous_write


def _create_progress_bar() -> Progress:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def _print_flagged_cases(reviews: dict[str, Review], output: Path) -> None:
    flagged = sorted((review.score, name) for name, review in reviews.items() if review.flagged)
    for _, name in flagged[:MAX_PRINTED_CASES]:
        review = reviews[name]
        reasons = review.reasons or [f"{label.name}: {label.reasons[0]}" for label in review.labels if label.reasons]
        print(f"Flagged {name}. {reasons[0]}")
    print(f"{len(flagged)} of {len(reviews)} masks are flagged. {output / REVIEW_PAGE} shows the least reliable first.")


def predict_files(
    predictor: Predictor,
    scans: PathLike,
    output: PathLike,
    formats: Sequence[str] = ("nifti",),
    probabilities: bool = False,
) -> dict[str, str]:
    """Segment every scan in `scans` and write the results, as `wmcg predict` does.

    Each case gets a mask in each format, an overlay (`CASE.png`) and a table (`CASE_volumes.csv`) with each
    label's volume in mL and its mean intensity in each channel, in the scan's units.
    `review.csv` and `review.html` rank the masks by reliability. They, `volumes.csv`, `provenance.csv` and
    `dataset.json` describe all masks in `output`, including those of earlier runs.
    An existing file is replaced only if it is an unedited prediction of the same scan. A scan that fails does not stop
    the others. Progress is printed to stdout, and failures to stderr.

    Args:
        predictor: The loaded model or ensemble.
        scans: A NIfTI, NRRD or MetaImage file, a file of a DICOM series, or a directory or zip archive, which is
            searched recursively. The channels of a multi-channel case are named `CASE_0000`, `CASE_0001` and so on.
            A model that was trained from a directory per case also takes that layout, such as `CASE/T1.nii.gz`.
        output: The output directory. It is created if it does not exist.
        formats: The mask formats: `"nifti"` (`CASE.nii.gz`), `"slicer"` (`CASE.seg.nrrd`) and, only for DICOM scans,
            `"dicom-seg"` (`CASE.seg.dcm`) and `"rtstruct"` (`CASE.rtstruct.dcm`).
        probabilities: Whether to also write `probabilities/CASE.nii.gz`, of shape `(X, Y, Z, classes)`.

    Returns:
        The error message of each scan that failed, keyed by its path (for DICOM, its directory and series number).
        The dictionary is empty if all scans succeeded.

    Raises:
        InputError: If `scans` does not exist or contains no scan, a format is unknown, or `output` equals `scans`,
            holds masks with different labels, or holds an edited `volumes.csv`, `provenance.csv`, `review.csv` or
            `review.html`.

    Examples:
        ```python
        failures = predict_files(Predictor("model.zip"), "scans", "masks", formats=["nifti", "slicer"])
        ```
    """
    model = predictor.model
    file_names = get_channel_file_names(model)
    search_result = find_scans(Path(scans), model.channel_count, model.modality, Path(output), file_names)
    cases = search_result.cases
    writer = PredictionWriter(Path(output), model, formats, probabilities, predictor.identity)
    print(*predictor.describe(), *(f"Skipped {entry}" for entry in search_result.skipped), sep="\n", flush=True)
    dicom_formats = " or ".join(title for key, title in DICOM_FORMATS.items() if key in formats)
    failures = {}
    try:
        with _create_progress_bar() as progress_bar:
            for case, future in zip(cases, _predict_cases(predictor, cases, writer, progress_bar), strict=True):
                if error := future.exception():
                    failures[case.source] = _describe_error(error)
                    print(f"FAILED {case.source}: {failures[case.source]}", file=sys.stderr, flush=True)
                else:
                    note = f" (no {dicom_formats}: the scan is not DICOM)" if dicom_formats and not case.series else ""
                    print(f"Wrote {', '.join(map(str, future.result()))}{note}", flush=True)
    finally:
        reviews = writer.write_summaries()
    if reviews:
        _print_flagged_cases({case.name: reviews[case.name] for case in cases if case.name in reviews}, Path(output))
    if failures:
        print(f"{len(failures)} of {len(cases)} scans failed.", file=sys.stderr)
    return failures
