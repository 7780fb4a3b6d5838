"""Assigns each label the fault that explains it best, and sorts the labels of all cases by suspicion."""

from dataclasses import dataclass, replace

from wmcg_nnunet.evaluation.audit.evidence import Cause, Evidence, Hypothesis

MIN_Z = 0.5  # below this, a hypothesis is not considered
MIN_CAUSE_Z = 2.0  # below this, no cause is named
SUSPECT_Z = 4.0  # has the score SUSPECT_SCORE
SUSPECT_SCORE = 0.5
MIN_Z_RATIO = 0.5  # of the best z-score on any of its structures, below which a hypothesis loses its priority
MAX_SECONDARY_Z = 3.0


@dataclass(frozen=True)
class Finding:
    """The verdict on one structure of one case, both given by their index."""

    case: int
    structure: int
    hypothesis: Hypothesis | None = None
    z_score: float = 0.0
    is_secondary: bool = False  # whether another finding of the case reports the same fault
    other_structure: int | None = None

    @property
    def score(self) -> float:
        return self.z_score / (self.z_score + SUSPECT_Z)

    def demote(self) -> "Finding":
        """Return a copy that ranks below the suspects, so that one fault does not fill the top of the list."""
        return replace(self, z_score=min(self.z_score, MAX_SECONDARY_Z), is_secondary=True)


def _select_hypotheses(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Greedily select hypotheses on disjoint structures, beginning with the one that gains the most Dice."""
    specific = sorted((item for item in hypotheses if item.cause != Cause.UNEXPLAINED), key=lambda item: item.z_score)
    max_z = {structure: hypothesis.z_score for hypothesis in specific for structure in hypothesis.structures}

    def get_priority(hypothesis: Hypothesis) -> tuple[bool, bool, float, float]:
        rival_z = max(max_z.get(structure, 0) for structure in hypothesis.structures)
        z_score = hypothesis.z_score
        return z_score >= MIN_CAUSE_Z, z_score >= MIN_Z_RATIO * rival_z, hypothesis.gain, z_score

    selected = []
    explained: set[int] = set()
    for hypothesis in sorted(hypotheses, key=get_priority, reverse=True):
        if explained.isdisjoint(hypothesis.structures):
            selected.append(hypothesis)
            explained.update(hypothesis.structures)
    return selected


def _demote_neighbors(evidence: Evidence, findings: dict[int, Finding]) -> None:
    """Demote the structures that a shifted label overwrote, and those that include a missing structure."""
    measured = evidence.measured
    for structure in list(findings):
        finding = findings[structure]
        index = finding.case, structure
        covered_ml = measured.covered_ml[index]
        neighbor = findings.get(measured.covering_structure[index])
        if not covered_ml or not neighbor or not neighbor.hypothesis or not finding.hypothesis:
            continue
        if len(finding.hypothesis.structures) > 1:
            continue
        dice = measured.dice[index]
        total_ml = measured.label_ml[index] + measured.predicted_ml[index]
        is_covered = covered_ml > measured.predicted_ml[index] / 2
        gain = 0 if is_covered else dice * covered_ml / (total_ml - covered_ml)
        is_explained = is_covered or gain > (evidence.usual_dice[structure] - dice) / 2
        if neighbor.hypothesis.cause == Cause.SHIFTED and neighbor.z_score >= SUSPECT_Z and is_explained:
            findings[structure] = replace(finding, other_structure=neighbor.structure).demote()
        elif finding.hypothesis.cause == Cause.MISSING and is_covered:
            findings[structure] = replace(finding, other_structure=neighbor.structure)
            if neighbor.hypothesis.cause == Cause.UNEXPLAINED:
                findings[neighbor.structure] = replace(neighbor, other_structure=structure).demote()


def _diagnose_case(evidence: Evidence, case: int) -> list[Finding]:
    findings = {}
    has_unexplained = False
    for hypothesis in _select_hypotheses(evidence.list_hypotheses(case, MIN_Z)):
        named = hypothesis if hypothesis.z_score >= MIN_CAUSE_Z else None
        for position, structure in enumerate(hypothesis.structures):
            finding = Finding(case, structure, named, float(hypothesis.z_score))
            if named and named.cause == Cause.SWAPPED:
                finding = replace(finding, other_structure=named.structures[1 - position])
            elif position or (has_unexplained and hypothesis.cause == Cause.UNEXPLAINED):
                finding = finding.demote()
            findings[structure] = finding
        has_unexplained |= hypothesis.cause == Cause.UNEXPLAINED
    _demote_neighbors(evidence, findings)
    drawn_structures = evidence.measured.is_drawn[case].nonzero()[0].tolist()
    return [findings.get(structure, Finding(case, structure)) for structure in drawn_structures]


def rank_labels(evidence: Evidence) -> list[Finding]:
    """Return one finding per drawn structure of each case, the most suspicious first."""
    case_count = len(evidence.measured.dice)
    findings = [finding for case in range(case_count) for finding in _diagnose_case(evidence, case)]
    return sorted(findings, key=lambda finding: -finding.z_score)
