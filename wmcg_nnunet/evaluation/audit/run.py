"""Audits a model's training labels, and writes audit.csv and audit.html."""

from dataclasses import dataclass
from pathlib import Path

from wmcg_nnunet.evaluation.audit.evidence import Evidence
from wmcg_nnunet.evaluation.audit.page import Fault, list_faults, render_audit_page
from wmcg_nnunet.evaluation.audit.ranking import SUSPECT_SCORE, rank_labels
from wmcg_nnunet.evaluation.audit.rows import AuditRow, build_row
from wmcg_nnunet.evaluation.audit.source import AuditSource, find_source
from wmcg_nnunet.evaluation.outputs import ResultWriter
from wmcg_nnunet.tables import Table, print_tables

FILE_NAMES = ("audit.csv", "audit.html")
MAX_PRINTED_FAULTS = 10


@dataclass(frozen=True)
class Audit:
    source: AuditSource
    rows: list[AuditRow]  # the most suspicious first, as `faults`
    faults: list[Fault]


def write_audit(
    model: str | Path, output: Path, labels: Path | None = None, picture_count: int = 20, postprocess: bool = True
) -> Audit:
    """Rank the training labels by their disagreement with the held-out masks, and write the files of FILE_NAMES.

    Args:
        model: A model directory, a fold directory, or the id of a dataset with a single model.
        output: The output directory.
        labels: The directory of labels. Default: labelsTr in nnUNet_raw, or else nnU-Net's preprocessed copy.
        picture_count: The number of faults that the page shows with a picture.
        postprocess: Whether to apply the post-processing that nnU-Net chose for the model.

    Returns:
        The rows of audit.csv, and the distinct faults among them.

    Raises:
        InputError: If the model has no held-out masks, a label is missing, unreadable or on another grid than its
            mask, or an output file exists and was edited.
    """
    source = find_source(model, labels, postprocess)
    writer = ResultWriter(output, FILE_NAMES)
    label_groups = source.label_groups
    evidence = Evidence(source.measure_cases(), list(label_groups))
    findings = rank_labels(evidence)
    rows = [build_row(finding, evidence, source.entry.pairs[finding.case].case, label_groups) for finding in findings]
    faults = list_faults(findings, rows, evidence.names)
    # Rendering reads masks again and can fail, which must not leave a mixture of two audits.
    page = render_audit_page(source, evidence, faults, picture_count)
    writer.write_csv("audit.csv", rows)
    writer.write_text("audit.html", page)
    return Audit(source, rows, faults)


def print_audit(audit: Audit) -> None:
    suspects = [fault for fault in audit.faults if fault.row["score"] >= SUSPECT_SCORE]
    lines = [
        [fault.row["case"], fault.organs, fault.row["cause"], f"{fault.row['score']:.2f}"]
        for fault in suspects[:MAX_PRINTED_FAULTS]
    ]
    table = Table("Most suspicious", ["Case", "Organ", "Likely cause", "Score"], lines)
    print_tables(f"Possible faults with a score of at least {SUSPECT_SCORE}: {len(suspects)}", [table] if lines else [])
    print(f"Audited {len(audit.source.entry.pairs)} cases in {audit.source.label_directory}.")
    for note in audit.source.notes:
        print(note)
