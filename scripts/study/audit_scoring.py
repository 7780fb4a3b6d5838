"""The study of `wmcg audit`: how many planted faults it ranks in the first tenth, and with which cause."""

from collections import defaultdict
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from audit_faults import Fault, plant_faults
from audit_training import HALVES, LABELS, Half, prepare_half, train_half
from stages import Study
from tables import write_tables

from wmcg_nnunet.evaluation.audit.evidence import Evidence
from wmcg_nnunet.evaluation.audit.measurement import Measurements, measure_case
from wmcg_nnunet.evaluation.audit.ranking import SUSPECT_SCORE, rank_labels
from wmcg_nnunet.evaluation.audit.rows import AuditRow, build_row
from wmcg_nnunet.evaluation.audit.run import write_audit
from wmcg_nnunet.evaluation.audit.source import find_source
from wmcg_nnunet.evaluation.masks import wrap_label_map
from wmcg_nnunet.evaluation.report.loading import read_pair
from wmcg_nnunet.results.splits import UPSTREAM_FOLD_COUNT
from wmcg_nnunet.tables import Table

REPLANTING_SEED_COUNT = 50


@dataclass(frozen=True)
class Outcome:
    fault: Fault
    is_in_first_tenth: bool
    has_right_cause: bool  # and is in the first tenth
    is_found_by_dice: bool  # in the first tenth of the list sorted by Dice


def score_rows(rows: list[AuditRow], faults: list[Fault]) -> list[Outcome]:
    """Judge each fault by the first row that has its case and one of its labels."""
    tenth = len(rows) // 10
    rows_by_dice = sorted(rows, key=lambda row: 1 if row["dice"] is None else row["dice"])
    outcomes = []
    for fault in faults:
        matches, dice_matches = (
            [row for row in ranking[:tenth] if row["case"] == fault.case and int(row["label"]) in fault.labels]
            for ranking in (rows, rows_by_dice)
        )
        has_right_cause = bool(matches) and matches[0]["cause"] == fault.cause
        outcomes.append(Outcome(fault, bool(matches), has_right_cause, bool(dice_matches)))
    return outcomes


class Replanter:
    """Audits other faults against the same held-out masks, none of which depends on the label of its own case."""

    def __init__(self, half: Half) -> None:
        source = find_source(half.experiment.model_directory, None, postprocess=True)
        self._label_groups = source.label_groups
        self._predictions = {
            pair.case: read_pair(source.entry, source.labeling, pair)[0] for pair in source.entry.pairs
        }
        images = half.read_original_labels()
        self.label_maps = {case: np.asarray(images[case].dataobj, np.uint8) for case in self._predictions}
        self._originals = {case: self._measure_case(case, voxels) for case, voxels in self.label_maps.items()}

    def _measure_case(self, case: str, voxels: np.ndarray) -> Measurements:
        prediction = self._predictions[case]
        label = wrap_label_map(nib.Nifti1Image(voxels, prediction.image.affine), {})
        return measure_case(prediction, label, self._label_groups, [True] * len(LABELS), None)

    def audit_labels(self, faulty_maps: dict[str, np.ndarray]) -> list[AuditRow]:
        """Return the rows for the original labels, with `faulty_maps` in place of their cases'."""
        measured = self._originals | {case: self._measure_case(case, voxels) for case, voxels in faulty_maps.items()}
        cases = list(measured)
        evidence = Evidence(Measurements.stack(list(measured.values())), list(self._label_groups))
        return [build_row(item, evidence, cases[item.case], self._label_groups) for item in rank_labels(evidence)]

    def score_seed(self, seed: int) -> list[Outcome]:
        planted = dict(plant_faults(self.label_maps, LABELS, seed))
        return score_rows(self.audit_labels({fault.case: voxels for fault, voxels in planted.items()}), list(planted))


def build_table(title: str, outcomes: list[Outcome]) -> Table:
    groups = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: (outcome.fault.cause, outcome.fault.size)):
        size = {"shifted": " by {} mm", "cut short": " by {}%"}.get(outcome.fault.cause, "")
        groups[outcome.fault.cause + size.format(outcome.fault.size)].append(outcome)
    rows = []
    for name, group in (groups | {"all": outcomes}).items():
        flags = [(item.is_in_first_tenth, item.has_right_cause, item.is_found_by_dice) for item in group]
        rows.append([name, str(len(group)), *(f"{ratio:.0%}" for ratio in np.mean(flags, axis=0))])
    return Table(title, ["Fault", "Count", "In the first tenth", "And with the right cause", "Lowest Dice first"], rows)


def _evaluate_half(half: Half, study: Study) -> list[Table]:
    audit = write_audit(half.experiment.model_directory, study.output_directory / f"audit_{half.index}")
    replanter = Replanter(half)
    trained_faults = [fault for fault, _ in plant_faults(replanter.label_maps, LABELS, half.index)]
    seeds = range(len(HALVES) + half.index, len(HALVES) * (REPLANTING_SEED_COUNT + 1), len(HALVES))
    rows = replanter.audit_labels({})
    summary = [
        f"{np.mean([row['dice'] for row in rows]):.3f}",
        str(len(rows)),
        str(sum(row["score"] >= SUSPECT_SCORE for row in rows)),
    ]
    return [
        build_table(f"{half.title}: faults in training", score_rows(audit.rows, trained_faults)),
        build_table(f"{half.title}: replanted", [item for seed in seeds for item in replanter.score_seed(seed)]),
        Table(f"{half.title}: original labels", ["Mean Dice", "Labels", f"Score at least {SUSPECT_SCORE}"], [summary]),
    ]


def evaluate_audit(study: Study) -> None:
    for half in HALVES:
        prepare_half(half)
    folds = range(UPSTREAM_FOLD_COUNT)
    for future in [study.pool.submit(train_half, half, fold, study.device) for half in HALVES for fold in folds]:
        future.result()
    write_tables(
        [table for half in HALVES for table in _evaluate_half(half, study)], study.output_directory / "audit.md"
    )
