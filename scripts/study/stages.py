"""The study's stages. Each requests the runs that it needs, and finished runs are reused."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import design
import numpy as np
import torch
from design import STEPS, TEST_SEEDS, VALIDATION_SEEDS, Arm
from schema import Result
from scoring import score_ensemble, score_fold
from tables import write_results
from training import train_arm


def _train_and_score(arm: Arm, seed: int, tilted: bool, device: torch.device, output_directory: Path) -> np.ndarray:
    torch.set_num_threads(1)
    # Each trainer also writes its output to a log file.
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        fold = train_arm(arm, seed, device)
        dice = score_fold(fold, tilted, device, output_directory)
    condition = "tilted" if tilted else "untransformed"
    description = f"{arm.title}, {arm.steps} steps, learning rate {arm.learning_rate:g}, seed {seed}, {condition}"
    print(f"{description}: {dice.mean():.2f}", flush=True)
    return dice


@dataclass
class Study:
    pool: Executor
    device: torch.device
    output_directory: Path

    def measure_arms(self, arms: Sequence[Arm], seeds: Sequence[int], tilted: bool = False) -> list[Result]:
        """Train and score every arm with every seed, and return one result per arm."""
        futures_by_arm = [
            [
                self.pool.submit(_train_and_score, arm, seed, tilted, self.device, self.output_directory)
                for seed in seeds
            ]
            for arm in arms
        ]
        results = []
        for arm, futures in zip(arms, futures_by_arm, strict=True):
            dice = np.array([future.result() for future in futures])
            results.append(Result(title=arm.title, steps=arm.steps, rate=arm.learning_rate, dice=dice))
        return results

    def tune_learning_rate(self, arm: Arm) -> tuple[Arm, list[Result]]:
        """Halve and double the learning rate until the best one has a worse one on each side.

        Returns:
            The arm with the best learning rate, and the results of all that were tried.
        """
        results_by_rate: dict[float, Result] = {}
        best_rate = arm.learning_rate
        while untried := [rate for rate in (best_rate / 2, best_rate, 2 * best_rate) if rate not in results_by_rate]:
            results = self.measure_arms([arm.create_variant(initial_lr=rate) for rate in untried], VALIDATION_SEEDS[:1])
            results_by_rate |= dict(zip(untried, results, strict=True))
            best_rate = max(results_by_rate, key=lambda rate: results_by_rate[rate]["dice"].mean())
        return arm.create_variant(initial_lr=best_rate), [results_by_rate[rate] for rate in sorted(results_by_rate)]

    def measure_trials(self) -> list[Result]:
        return self.measure_arms([design.WINDOWED_MUON, *design.TRIALS], VALIDATION_SEEDS)

    def measure_rotation_ranges(self, tilted: bool) -> list[Result]:
        return self.measure_arms(design.ROTATION_RANGE_ARMS, VALIDATION_SEEDS[:1], tilted)

    def tune_arms(self) -> tuple[list[Arm], list[Result]]:
        """Return TUNED_ARMS and the long baseline with their best learning rates, and the results of the searches."""
        with ThreadPoolExecutor(len(design.TUNED_ARMS)) as search_pool:
            searches = list(search_pool.map(self.tune_learning_rate, design.TUNED_ARMS))
        # A longer run needs no higher learning rate than a short one, and a search would cost a third of the study.
        long_rates = [factor * design.BASELINE.learning_rate for factor in (0.5, 1)]
        long_arms = [design.LONG_BASELINE.create_variant(initial_lr=rate) for rate in long_rates]
        long_results = self.measure_arms(long_arms, VALIDATION_SEEDS[:1])
        best_index = int(np.argmax([result["dice"].mean() for result in long_results]))
        searches.append((long_arms[best_index], long_results))
        return [arm for arm, _ in searches], [result for _, results in searches for result in results]

    def measure_rate_transfer(self) -> list[Result]:
        """Measure whether the recipe's learning rate also suits a long run and the full-size network."""
        long_arm = design.FAST.create_variant(steps=design.LONG_STEPS)
        rates = [factor * design.FULL_SIZE.learning_rate for factor in (0.5, 1, 2)]
        full_size_arms = [design.FULL_SIZE.create_variant(initial_lr=rate) for rate in rates]
        return self.measure_arms([long_arm, *full_size_arms], VALIDATION_SEEDS[:1])

    def measure_prediction_modes(self) -> list[Result]:
        """Score an ensemble of three folds that were trained with mirroring, without and with `--fast`."""
        # Two calls are needed, because validation seeds and test seeds are scored on different numbers of cases.
        for seeds in (VALIDATION_SEEDS, TEST_SEEDS[:1]):
            self.measure_arms([design.MIRRORED], seeds)
        model_directory = train_arm(design.MIRRORED, 0, self.device).model_directory
        return [
            Result(title=title, dice=score_ensemble(model_directory, fast, self.device)[None])
            for title, fast in {"Default": False, "--fast": True}.items()
        ]

    def measure_test_cases(self, tuned_arms: list[Arm]) -> tuple[list[Result], list[Result]]:
        """Return the results on the untransformed test cases, and those on the tilted ones."""
        baseline = tuned_arms[design.TUNED_ARMS.index(design.BASELINE)]
        short_arms = [arm.create_variant(steps=STEPS // 4) for arm in (baseline, design.FAST)]
        reported_arms = [arm for arm in tuned_arms if arm.title not in design.VALIDATION_ONLY_TITLES]
        arms = [design.FAST, design.TILTED, *reported_arms, design.UPSTREAM_UNET, *short_arms]
        untransformed_results = self.measure_arms(arms, TEST_SEEDS)
        tilted_results = self.measure_arms([baseline, design.FAST, design.TILTED], TEST_SEEDS, tilted=True)
        return untransformed_results, tilted_results


def compare_recipes(study: Study) -> None:
    results = {"ranges": study.measure_rotation_ranges(tilted=False)}
    results["ranges_tilted"] = study.measure_rotation_ranges(tilted=True)
    results["trials"] = study.measure_trials()
    tuned_arms, results["rates"] = study.tune_arms()
    results["upright"], results["tilted"] = study.measure_test_cases(tuned_arms)
    results["prediction"] = study.measure_prediction_modes()
    results["carry_over"] = study.measure_rate_transfer()
    write_results(results, study.output_directory)
