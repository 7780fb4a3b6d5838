"""The rows of audit.csv."""

from typing import TypedDict

from wmcg_nnunet.evaluation.audit.evidence import Evidence
from wmcg_nnunet.evaluation.audit.ranking import Finding
from wmcg_nnunet.images.label_lists import LabelGroups


class AuditRow(TypedDict):
    case: str
    label: str  # the mask values, as in volumes.csv
    organ: str
    score: float
    cause: str  # empty if there is no evidence of a fault
    other_organ: str
    dice: float | None  # None if the label and the prediction are both empty
    usual_dice: float
    label_ml: float
    predicted_ml: float
    details: str


def build_row(finding: Finding, evidence: Evidence, case_name: str, label_groups: LabelGroups) -> AuditRow:
    index = finding.case, finding.structure
    measured = evidence.measured
    name = evidence.names[finding.structure]
    other_name = "" if finding.other_structure is None else evidence.names[finding.other_structure]
    details = finding.hypothesis.details if finding.hypothesis else ""
    if other_name and finding.is_secondary:
        details += f" This probably follows from the fault of {other_name}."
    elif other_name and finding.hypothesis and len(finding.hypothesis.structures) == 1:
        details += f" Most of that is labeled as {other_name}."
    is_empty = not measured.label_ml[index] and not measured.predicted_ml[index]
    return AuditRow(
        case=case_name,
        label=" ".join(map(str, label_groups[name])),
        organ=name,
        score=round(finding.score, 3),
        cause=finding.hypothesis.cause.value if finding.hypothesis else "",
        other_organ=other_name,
        dice=None if is_empty else round(float(measured.dice[index]), 3),
        usual_dice=round(float(evidence.usual_dice[finding.structure]), 3),
        label_ml=round(float(measured.label_ml[index]), 3),
        predicted_ml=round(float(measured.predicted_ml[index]), 3),
        details=details,
    )
