"""The audit as one self-contained HTML page."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from rich.progress import track

from wmcg_nnunet.evaluation.audit.evidence import RELIABLE_DICE, Evidence
from wmcg_nnunet.evaluation.audit.ranking import SUSPECT_SCORE, Finding
from wmcg_nnunet.evaluation.audit.rows import AuditRow
from wmcg_nnunet.evaluation.audit.source import AuditSource
from wmcg_nnunet.evaluation.report.loading import read_pair
from wmcg_nnunet.evaluation.report.page import assign_display_labels, build_display_map, encode_png, find_scan
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.images.overlay import save_comparison
from wmcg_nnunet.pages import render_page

MAX_LISTED_FAULTS = 200


@dataclass(frozen=True)
class Fault:
    """A hypothesis, with the row of its first structure."""

    finding: Finding
    row: AuditRow
    organs: str


@dataclass(frozen=True)
class _Picture:
    data_url: str
    label_path: Path
    has_scan: bool


def list_faults(findings: list[Finding], rows: list[AuditRow], names: list[str]) -> list[Fault]:
    """Return each fault once, although a swap or a fault of a whole case has several rows."""
    faults = []
    for finding, row in zip(findings, rows, strict=True):
        hypothesis = finding.hypothesis
        if hypothesis and not finding.is_secondary and finding.structure == hypothesis.structures[0]:
            structure_names = [names[structure] for structure in sorted(hypothesis.structures)]
            organs = "whole case" if hypothesis.is_whole_case else " and ".join(structure_names)
            faults.append(Fault(finding, row, organs))
    return faults


def _draw_fault(source: AuditSource, finding: Finding) -> _Picture:
    assert finding.hypothesis
    pair = source.entry.pairs[finding.case]
    label_groups = source.label_groups
    structures = {*finding.hypothesis.structures, finding.other_structure}
    shown_names = {name for index, name in enumerate(label_groups) if index in structures}
    names = {label: name for label, name in assign_display_labels(label_groups).items() if name in shown_names}
    prediction, label = read_pair(source.entry, source.labeling, pair)
    predicted_map, label_map = (build_display_map(mask, label_groups, names) for mask in (prediction, label))
    scan = find_scan(source.entry, pair, label)
    background = scan or nib.Nifti1Image(np.uint8(get_array(label.image) > 0), label.image.affine)
    save = partial(save_comparison, image=background, labels=label_map, prediction=predicted_map, names=names)
    return _Picture(encode_png(save), pair.reference, scan is not None)


def render_audit_page(source: AuditSource, evidence: Evidence, faults: list[Fault], picture_count: int) -> str:
    """Return the content of audit.html, with a picture of each of the first `picture_count` faults."""
    pictured_faults = track(faults[:picture_count], "Drawing", transient=True)
    labeled_counts = (evidence.measured.label_ml > 0).sum(0)
    return render_page(
        "audit.html",
        "Label audit",
        source=source,
        faults=faults[: max(MAX_LISTED_FAULTS, picture_count)],
        fault_count=len(faults),
        suspect_count=sum(fault.row["score"] >= SUSPECT_SCORE for fault in faults),
        suspect_score=SUSPECT_SCORE,
        pictures=[_draw_fault(source, fault.finding) for fault in pictured_faults],
        structures=list(zip(evidence.names, labeled_counts, evidence.usual_dice, strict=True)),
        weak_names=np.compress((labeled_counts > 0) & (evidence.usual_dice < RELIABLE_DICE), evidence.names).tolist(),
        reliable_dice=RELIABLE_DICE,
    )
