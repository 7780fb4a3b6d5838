"""Chooses the pairs of models to ensemble, and turns each into a source that is scored like a model."""

from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import torch

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.models import load_postprocessing
from wmcg_nnunet.evaluation.report.ensemble_masks import Ensemble, write_pending_masks
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource, describe_postprocessing
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.evaluation.report.probabilities import MissingProbabilitiesError, ProbabilitySource
from wmcg_nnunet.evaluation.report.scoring import ScoredEntry
from wmcg_nnunet.evaluation.report.summary import compute_shared_dice
from wmcg_nnunet.inference.compatibility import check_ensemble

CACHE_DIRECTORY_NAME = "ensemble_masks"
MAX_MEMBER_COUNT = 4  # six pairs
PREDICTION_HINT = (
    "Add --ensembles to this command. It predicts the validation cases from the checkpoints, without training."
)


@dataclass
class EnsembleBuilder:
    """Builds the ensembles of one report. `notes` says which pairs were omitted, and why."""

    output: Path
    device: torch.device | None  # predicts the probabilities that are not stored; None uses only the stored ones
    postprocess: bool
    notes: list[str] = field(default_factory=list)

    def _select_members(self, models: list[ScoredEntry]) -> dict[ProbabilitySource, Labeling]:
        """Return the models to pair, in the report's order."""
        members = {}
        for scored in models:
            if scored.entry.model and scored.scores:
                try:
                    members[ProbabilitySource(scored.entry, scored.entry.model, self.device)] = scored.labeling
                except InputError as error:
                    self.notes.append(f"{scored.entry.name} is in no ensemble. {error}")
        if len(members) <= MAX_MEMBER_COUNT:
            return members
        dice = compute_shared_dice(models)
        best = sorted(members, key=lambda member: -dice[member.entry.name])[:MAX_MEMBER_COUNT]
        self.notes.append(
            f"Of {len(members)} models, only the {MAX_MEMBER_COUNT} with the highest Dice are paired: "
            f"{', '.join(member.entry.name for member in best)}. To pair others, pass only their directories."
        )
        return {member: labeling for member, labeling in members.items() if member in best}

    def _pair_members(self, members: dict[ProbabilitySource, Labeling]) -> list[Ensemble]:
        ensembles = []
        for first, second in combinations(members, 2):
            if first.model.directory == second.model.directory:  # folds of one model
                continue
            ensemble = Ensemble(first, second, self.output / CACHE_DIRECTORY_NAME)
            try:
                check_ensemble([first.model, second.model])
                if members[first].mapping != members[second].mapping:
                    raise InputError("--map translates their ids differently.")
                if first.pairs.keys().isdisjoint(second.pairs):
                    raise InputError("No case was held out by a finished fold of both models.")
                ensembles.append(ensemble)
            except InputError as error:
                self.notes.append(f"{_join_names(ensemble)} is not scored. {error}")
        return ensembles

    def _select_stored(self, ensembles: list[Ensemble]) -> list[Ensemble]:
        """Return the ensembles whose masks are cached, or can be computed from stored probabilities."""
        selected = []
        lacking_names: list[str] = []
        for ensemble in ensembles:
            cases = ensemble.list_pending_cases()
            names = [
                member.entry.name
                for member in ensemble.members
                if not all(member.get_stored_path(case).is_file() for case in cases)
            ]
            lacking_names += names
            if not names:
                selected.append(ensemble)
        if lacking_names:
            self.notes.append(
                f"Ensembles not scored: {len(ensembles) - len(selected)} of {len(ensembles)}, because these models "
                f"stored no probabilities (--npz): {', '.join(dict.fromkeys(lacking_names))}. {PREDICTION_HINT}"
            )
        return selected

    def _create_entry(self, ensemble: Ensemble, used_names: list[str]) -> ReportSource:
        first, second = ensemble.members
        name = _join_names(ensemble)
        while name in used_names:
            name += " (ensemble)"
        has_same_split = all(first.pairs[case].fold == second.pairs[case].fold for case in ensemble.mask_paths)
        pairs = [
            MaskPair(case, first.pairs[case].fold if has_same_split else None, path, first.pairs[case].reference)
            for case, path in ensemble.mask_paths.items()
        ]
        postprocessing = load_postprocessing(first.model, second.model) if self.postprocess else None
        notes = describe_postprocessing(postprocessing, first.model)
        if not has_same_split:
            notes.append("Its models have different splits. For each case, each uses the fold that held that case out.")
        return ReportSource(
            name=name,
            directory=ensemble.cache_directory,
            pairs=pairs,
            model=first.model,
            notes=notes,
            postprocessing=postprocessing,
            undrawn_labels=first.entry.undrawn_labels,
            members=[first.entry, second.entry],
        )

    def build_entries(self, models: list[ScoredEntry]) -> list[tuple[ReportSource, Labeling]]:
        """Write the masks of each possible ensemble of two `models`, and return it with its labeling.

        Raises:
            InputError: If there is a `device`, and an ensemble's masks cannot be computed. Without one, this is a note.
        """
        if sum(bool(scored.entry.model and scored.scores) for scored in models) < 2:
            return []
        members = self._select_members(models)
        ensembles = self._pair_members(members)
        if self.device is None:
            ensembles = self._select_stored(ensembles)
        write_pending_masks(ensembles)
        entries = []
        used_names = [scored.entry.name for scored in models]
        for ensemble in ensembles:
            if ensemble.error is None:
                entry = self._create_entry(ensemble, used_names)
                entries.append((entry, members[ensemble.first]))
                used_names.append(entry.name)
                continue
            message = f"{_join_names(ensemble)} is not scored. {ensemble.error}"
            if self.device:
                raise InputError(message)
            is_missing = isinstance(ensemble.error, MissingProbabilitiesError)
            self.notes.append(f"{message} {PREDICTION_HINT}" if is_missing else message)
        return entries


def _join_names(ensemble: Ensemble) -> str:
    return " + ".join(member.entry.name for member in ensemble.members)
