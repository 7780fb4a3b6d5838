"""The review page, which shows every case's overlay, spacing and volumes, with the outliers first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.stats import median_abs_deviation

from wmcg_nnunet.datasets.checks.problems import Problem
from wmcg_nnunet.datasets.custom.annotations import AnnotatedCase
from wmcg_nnunet.datasets.custom.label_scheme import LabelScheme
from wmcg_nnunet.datasets.custom.staging import MaskTask
from wmcg_nnunet.files import write_text
from wmcg_nnunet.pages import format_number, render_page
from wmcg_nnunet.tables import Table

OUTLIER_SCORE = 3.5  # in robust standard deviations
MIN_SAMPLE_SIZE = 3
# The lower limits of a standard deviation, so that a small difference from very uniform cases is no outlier.
MIN_LOG_DEVIATION = 0.15
MIN_HOUNSFIELD_DEVIATION = 20.0


@dataclass(frozen=True)
class _Measurement:
    name: str
    unit: str
    value: float


@dataclass
class CaseSection:
    """The values that review.html shows for one case."""

    name: str
    sources: list[str]
    geometry: str = ""
    overlay: str = ""  # relative to the page
    volumes: dict[str, float | None] = field(default_factory=dict)  # in mL; None if not drawn
    problems: list[Problem] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)
    score: float = 0
    measurements: list[_Measurement] = field(default_factory=list)

    @property
    def has_error(self) -> bool:
        return any(problem.is_error for problem in self.problems)


def _create_section(
    case: AnnotatedCase, task: MaskTask | None, groups: Mapping[str, list[int]], is_ct: bool, page: Path
) -> CaseSection:
    record = case.record
    sources = [*map(str, case.entry.image_paths), *(label.format() for label in case.entry.labels)]
    section = CaseSection(case.entry.name, sources)
    if task is None:
        return section
    section.overlay = task.overlay_path.relative_to(page.parent).as_posix()
    spacing = " × ".join(map(format_number, record.spacing))
    section.geometry = f"{' × '.join(map(str, record.shape))} voxels of {spacing} mm, from {record.orientation}"
    for axis, length in zip("xyz", record.spacing, strict=True):
        section.measurements.append(_Measurement(f"Spacing in {axis}", "mm", length))
    for name, ids in groups.items() if case.drawn else ():
        is_member = np.isin(task.label_ids, ids)
        voxel_count = int(np.array(record.voxel_counts)[is_member].sum())
        section.volumes[name] = voxel_count * record.voxel_milliliters if name in case.drawn else None
        if voxel_count and name in case.drawn:
            section.measurements.append(_Measurement(f"Volume of {name}", "mL", voxel_count * record.voxel_milliliters))
        if voxel_count and name in case.drawn and is_ct:  # it reveals a flipped or shifted mask of normal volume
            mean = np.array(record.intensity_sums)[is_member].sum() / voxel_count
            section.measurements.append(_Measurement(f"Mean intensity of {name}", "HU", mean))
    return section


def _score_outliers(sections: Sequence[CaseSection]) -> None:
    """Compare each measurement with the median over the cases. Volumes and spacings are compared as logarithms."""
    samples = defaultdict(list)
    for section in sections:
        for measurement in section.measurements:
            samples[measurement.name, measurement.unit].append((section, measurement.value))
    for (name, unit), sample in samples.items():
        if len(sample) < MIN_SAMPLE_SIZE:
            continue
        values = np.array([value for _, value in sample])
        scaled = values if unit == "HU" else np.log(values)
        min_deviation = MIN_HOUNSFIELD_DEVIATION if unit == "HU" else MIN_LOG_DEVIATION
        scores = np.abs(scaled - np.median(scaled)) / max(median_abs_deviation(scaled, scale="normal"), min_deviation)
        median = format_number(float(np.median(values)))
        for (section, value), score in zip(sample, scores, strict=True):
            section.score = max(section.score, score)
            if score > OUTLIER_SCORE:
                section.outliers.append(f"{name}: {format_number(value)} {unit}, where the median is {median}.")


def create_sections(
    cases: Sequence[AnnotatedCase], tasks: Mapping[str, MaskTask], scheme: LabelScheme, is_ct: bool, page: Path
) -> list[CaseSection]:
    """Measure every case, and mark the outliers. `tasks` lacks the cases whose scan is unreadable."""
    groups = scheme.groups
    sections = [_create_section(case, tasks.get(case.entry.name), groups, is_ct, page) for case in cases]
    _score_outliers(sections)
    return sections


def _list_label_rows(scheme: LabelScheme, sections: Sequence[CaseSection]) -> Iterator[list[str]]:
    for name, ids in scheme.groups.items():
        volumes = [section.volumes[name] for section in sections if section.volumes]
        present = [volume for volume in volumes if volume]
        median = format_number(float(np.median(present))) if present else ""
        counts = len(present), volumes.count(0), volumes.count(None)
        yield [name, "+".join(map(str, ids)), *map(str, counts), median]


def build_label_table(scheme: LabelScheme, sections: Sequence[CaseSection]) -> Table:
    header = ["label", "ids", "cases: present", "absent", "not drawn", "median mL"]
    return Table("Labels", header, list(_list_label_rows(scheme, sections)))


def write_page(
    page: Path, title: str, sections: Sequence[CaseSection], labels: Table, problems: Sequence[Problem]
) -> None:
    """Write the page. It links to the overlays, so its size and the browser's memory stay small for many cases."""
    sections_by_name = {section.name: section for section in sections}
    for problem in problems:
        for name in sections_by_name.keys() & set(problem.cases):
            sections_by_name[name].problems.append(problem)
    ordered = sorted(sections, key=lambda item: (not item.has_error, not item.outliers, not item.problems, -item.score))
    values = {"sections": ordered, "labels": labels, "problems": problems, "names": sections_by_name}
    write_text(page, render_page("conversion.html", title, **values))
