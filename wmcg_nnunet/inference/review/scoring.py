"""Combines the evidence of a prediction and the findings into a review."""

from collections.abc import Sequence
from math import prod
from typing import Any

import nibabel as nib
import numpy as np

from wmcg_nnunet.images.geometry import get_affine_in_mm, get_array
from wmcg_nnunet.inference.compatibility import get_unique_channel_names
from wmcg_nnunet.inference.postprocessing import Postprocessing
from wmcg_nnunet.inference.review.agreement import Agreement
from wmcg_nnunet.inference.review.evidence import Evidence
from wmcg_nnunet.inference.review.features import Features, count_voxels, list_structures, measure_features
from wmcg_nnunet.inference.review.findings import Finding, check_channels, check_structures
from wmcg_nnunet.inference.review.schema import LabelReview, Review
from wmcg_nnunet.inference.review.statistics import RECORD_KEY, TrainingStatistics
from wmcg_nnunet.results.models import TrainedModel

# Relative to the label's pseudo Dice in training, since the folds always agree less on a difficult label.
MIN_RELATIVE_CONFIDENCE = 0.6
FLAGGED_FRACTION = 0.5
DECIMALS = 4


def _list_statistics_records(model: TrainedModel) -> list[dict[str, Any]]:
    return [statistics for record in model.records if (statistics := record.get(RECORD_KEY))]


class Reviewer:
    def __init__(self, models: Sequence[TrainedModel], postprocessing: Postprocessing) -> None:
        self.models = models
        self.postprocessing = postprocessing
        self.structures = list_structures(models[0].dataset_json)
        self.groups = list(self.structures.values())
        self.channel_names = get_unique_channel_names(models[0])
        # An ensemble is compared with the training cases of its first model that has statistics.
        records = [_list_statistics_records(model) for model in models]
        self.model_index = next((index for index, model_records in enumerate(records) if model_records), 0)
        self.statistics = TrainingStatistics.from_records(records[self.model_index]) if any(records) else None
        pseudo_dice = models[self.model_index].pseudo_dice
        usual_dice = [pseudo_dice.get(tuple(values), 1.0) for values in self.groups]
        self.min_confidences = MIN_RELATIVE_CONFIDENCE * np.array(usual_dice)

    def _measure_features(self, evidence: Evidence, volumes_ml: np.ndarray) -> Features:
        sampled_mask = evidence.get_sampled_mask()
        self.postprocessing.apply(sampled_mask.T)
        return measure_features(evidence.voxels, evidence.spacing, sampled_mask, volumes_ml, self.groups)

    def _check_confidences(self, confidences: np.ndarray, is_present: np.ndarray) -> list[Finding]:
        has_several_networks = sum(len(model.networks) for model in self.models) > 1
        reason = "The folds or models disagree about it." if has_several_networks else "Its probabilities are low."
        indices = np.flatnonzero(is_present & (confidences < self.min_confidences))
        return [Finding(reason, 1, index) for index in indices.tolist()]

    def _create_review(self, confidences: np.ndarray, is_present: np.ndarray, findings: list[Finding]) -> Review:
        scan_findings = [finding for finding in findings if finding.structure is None]
        labels = []
        is_scored = is_present.copy()
        for index, (name, values) in enumerate(self.structures.items()):
            own_findings = [finding for finding in findings if finding.structure == index]
            has_support = any(finding.factor < 1 for finding in own_findings)
            applicable = [finding for finding in scan_findings if has_support or not finding.needs_support]
            score = confidences[index] * prod(finding.factor for finding in applicable + own_findings)
            reasons = [finding.reason for finding in own_findings]
            labels.append(LabelReview(name, values, round(float(score), DECIMALS), reasons))
            is_scored[index] |= has_support
        scores = np.array([label.score for label in labels])
        has_reasons = np.array([bool(label.reasons) for label in labels])
        is_mostly_suspect = has_reasons.sum() >= FLAGGED_FRACTION * max((is_present | has_reasons).sum(), 1)
        return Review(
            score=round(float((scores[is_scored] if is_scored.any() else scores).mean()), DECIMALS),
            flagged=bool(scan_findings or is_mostly_suspect),
            reasons=[finding.reason for finding in scan_findings],
            labels=sorted(labels, key=lambda label: label.score),
        )

    def review(self, mask: nib.Nifti1Image, evidence: Sequence[Evidence], model_agreement: Agreement | None) -> Review:
        """Review the final `mask`, from each model's `evidence` and the agreement between an ensemble's models."""
        volumes_ml = count_voxels(get_array(mask), self.groups) * abs(np.linalg.det(get_affine_in_mm(mask))) / 1000
        is_present = volumes_ml > 0
        confidences = np.mean([item.compute_confidences(is_present) for item in evidence], 0)
        if model_agreement:
            model_dice = model_agreement.compute_dice(self.groups)
            confidences = np.where(is_present, (confidences + model_dice) / 2, confidences)
        findings = self._check_confidences(confidences, is_present)
        if self.statistics:
            features = self._measure_features(evidence[self.model_index], volumes_ml)
            findings += check_channels(features, self.statistics, self.channel_names)
            findings += check_structures(features, self.statistics, list(self.structures), self.channel_names)
        if not is_present.any() and (not self.statistics or np.isnan(self.statistics.absence_rates).all()):
            findings.append(Finding("The mask is empty.", 0))
        return self._create_review(confidences, is_present, findings)
