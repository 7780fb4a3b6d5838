"""Measures models on cases. Every result is cached immediately, so that an interrupted run resumes."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.progress import track

import wmcg_nnunet
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.models import load_postprocessing
from wmcg_nnunet.evaluation.outputs import ResultWriter
from wmcg_nnunet.evaluation.robustness import summary
from wmcg_nnunet.evaluation.robustness.cases import LabeledCase, find_named_cases, find_validation_cases
from wmcg_nnunet.evaluation.robustness.measurement import CaseEvaluator, load_stages
from wmcg_nnunet.evaluation.robustness.schema import CaseRow, RobustnessReport, TransformScores
from wmcg_nnunet.evaluation.robustness.transforms import Transform, create_identity
from wmcg_nnunet.evaluation.undrawn import check_reference_ids
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.inference.postprocessing import Postprocessing
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.results.locations import find_models
from wmcg_nnunet.results.models import ModelDirectory, get_distinct_names


def _compute_cache_key(stages: list[Segmenter], case: LabeledCase, postprocessing: Postprocessing | None) -> str:
    """Hash everything that the scores of `case` depend on, except the transform."""
    paths = [*case.files, *(path for stage in stages for path in stage.model.checkpoints)]
    file_stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    mirror_axes = [stage.mirror_axes for stage in stages]
    postprocessing_steps = postprocessing.steps if postprocessing else []
    inputs = (wmcg_nnunet.__version__, case.name, file_stats, mirror_axes, postprocessing_steps)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _remove_undrawn_scores(scores: TransformScores, is_drawn: list[bool]) -> TransformScores:
    """The cache keeps every label, so it stays valid if the record changes. Agreement needs no reference."""
    scores = scores.copy()
    for key in ("dice", "dice_interpolated"):
        scores[key] = [dice if drawn else None for dice, drawn in zip(scores[key], is_drawn, strict=True)]
    return scores


def measure_case(
    stages: list[Segmenter],
    case: LabeledCase,
    transforms: Sequence[Transform],
    cache_directory: Path,
    postprocessing: Postprocessing | None = None,
) -> Iterator[CaseRow]:
    """Yield one row per transform. The case is read only if `cache_directory` lacks one of the scores."""
    cache_path = cache_directory / f"{_compute_cache_key(stages, case, postprocessing)}.json"
    cache: dict[str, TransformScores] = read_json(cache_path) if cache_path.is_file() else {}
    cache_directory.mkdir(parents=True, exist_ok=True)
    is_drawn = list(map(case.annotation.is_drawn, stages[-1].model.label_groups.values()))
    evaluator = None
    for transform in transforms:
        matrix_key = str(transform.matrix.round(9).tolist())
        if matrix_key not in cache:
            try:
                if evaluator is None:
                    *channels, labels = case.read()
                    evaluator = CaseEvaluator(stages, channels, labels, postprocessing)
                    check_reference_ids(case.files[-1], evaluator.reference_ids, case.annotation)
                cache[matrix_key] = evaluator.score_transform(transform)
            except InputError as error:
                raise InputError(f"{case.name}: {error} Then run the same command again to resume.") from error
            write_json(cache_path, cache)
        yield {
            "case": case.name,
            "family": transform.family,
            "amount": transform.amount,
            "matrix": transform.matrix.tolist(),
            **_remove_undrawn_scores(cache[matrix_key], is_drawn),
        }


@dataclass(frozen=True)
class _RobustnessRun:
    """The options of one call of `measure_robustness`."""

    transforms: list[Transform]
    output: Path
    device: torch.device
    mirror: bool
    scans_and_labels: tuple[Path, Path] | None
    max_cases: int | None
    postprocess: bool
    leaked_cases: dict[str, list[str]] = field(default_factory=dict)  # by model, measured cases that it trained on

    def _find_cases(self, model: ModelDirectory) -> dict[str | None, list[LabeledCase]]:
        """Return the cases by the fold that predicts them. The key None is the ensemble of all folds."""
        if self.scans_and_labels:
            return {None: find_named_cases(*self.scans_and_labels, model, self.output)}
        return dict(find_validation_cases(model).items())

    def measure_models(self, directories: list[Path]) -> tuple[list[str], dict[str, list[CaseRow]]]:
        """Return the label names, and each model's rows on the cases that all models have."""
        models = [ModelDirectory(directory) for directory in directories]
        if any(list(model.label_groups.items()) != list(models[0].label_groups.items()) for model in models):
            raise InputError("The models have different labels. Measure the models of each dataset separately.")
        cases_by_model = [self._find_cases(model) for model in models]
        name_sets = [{case.name for cases in by_fold.values() for case in cases} for by_fold in cases_by_model]
        shared_names = set.intersection(*name_sets)
        if not shared_names:
            raise InputError("The models have no validation case in common. Pass cases with --scans and --labels.")
        selected_names = sorted(shared_names)[: self.max_cases]
        rows: dict[str, list[CaseRow]] = {}
        for name, directory, cases_by_fold in zip(get_distinct_names(models), directories, cases_by_model, strict=True):
            rows[name] = []
            pending_names = set(selected_names)
            for fold, fold_cases in cases_by_fold.items():
                if cases := [case for case in fold_cases if case.name in pending_names]:
                    pending_names -= {case.name for case in cases}
                    rows[name] += self._measure_fold(name, directory, fold, cases)
        return list(models[0].label_groups), rows

    def _measure_fold(self, name: str, directory: Path, fold: str | None, cases: list[LabeledCase]) -> list[CaseRow]:
        # Validation cases come from the training dataset, so their units need no check.
        stages = load_stages(directory, [fold] if fold else None, self.device, self.mirror, check_units=fold is None)
        model = stages[-1].model
        transform_count = len(self.transforms)
        print(f"{name}, folds {', '.join(model.folds)}: {len(cases)} cases, {transform_count} transforms", flush=True)
        if leaked := sorted(model.seen_cases & {case.name for case in cases}):
            self.leaked_cases.setdefault(name, []).extend(leaked)
            print(
                f"  The model was trained on {len(leaked)} cases with these names, such as {leaked[0]}, so its Dice "
                "is optimistic."
            )
        postprocessing = load_postprocessing(ModelDirectory(directory)) if self.postprocess else None
        if postprocessing and postprocessing.steps:
            print(f"  {postprocessing.describe(model.label_names)}")
        cache_directory = self.output / "measured"
        rows = (
            row
            for case in cases
            for row in measure_case(stages, case, self.transforms, cache_directory, postprocessing)
        )
        return list(track(rows, "Predicting", len(cases) * transform_count, transient=True))


def measure_robustness(
    models: Sequence[str | Path],
    transforms: Sequence[Transform],
    output: Path,
    device: torch.device,
    scans: Path | None = None,
    labels: Path | None = None,
    max_cases: int | None = None,
    mirror: bool = True,
    postprocess: bool = True,
) -> RobustnessReport:
    """Score models on transformed scans, and write robustness.json, robustness.csv and robustness.png.

    Args:
        models: Model directories or dataset ids. The first model is the baseline.
        transforms: The transforms to measure. The identity is always added.
        output: The output directory. A second call reuses the scores that are cached in it.
        device: The device that runs the networks.
        scans: A scan or a directory of scans, as for `wmcg predict`. Default: each fold's validation cases.
        labels: The reference labels of `scans`.
        max_cases: Measure only this many cases, the first by name.
        mirror: Whether to average the predictions over the mirror axes of training.
        postprocess: Whether to apply the post-processing that nnU-Net chose for each model.

    Returns:
        The content of robustness.json.

    Raises:
        InputError: If `transforms` is empty, only one of `scans` and `labels` is given, the models have different
            labels or no case in common, a case is invalid, or an output file exists and was edited.
    """
    if not transforms:
        raise InputError("No transform is selected. Add --cone, --right-angles, --scales or --shears.")
    if (scans is None) != (labels is None):
        raise InputError("--scans and --labels must be given together. Omit both to measure the validation cases.")
    run = _RobustnessRun(
        transforms=[create_identity(), *transforms],
        output=output,
        device=device,
        mirror=mirror,
        scans_and_labels=(scans, labels) if scans and labels else None,
        max_cases=max_cases,
        postprocess=postprocess,
    )
    writer = ResultWriter(output, summary.FILE_NAMES)
    label_names, rows_by_model = run.measure_models(find_models(models))
    report = summary.summarize_scores(label_names, rows_by_model, run.leaked_cases)
    summary.write_report(report, writer)
    return report
