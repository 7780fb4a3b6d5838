"""Builds the content of nnU-Net's summary.json from the metrics of each case, without the undrawn labels."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from wmcg_nnunet.config.undrawn_labels import UndrawnLabels


def summarize_cases(results: list[dict[str, Any]], undrawn_labels: UndrawnLabels, file_suffix: str) -> dict[str, Any]:
    """Return the summary of `results`, each from nnU-Net's `compute_metrics`. This modifies `results`.

    Every metric of an undrawn label becomes NaN, which nnU-Net's means skip. The foreground mean omits a label that is
    drawn in none of the cases.
    """
    drawn_labels = set()
    for result in results:
        annotation = undrawn_labels.get_annotation(Path(result["reference_file"]).name.removesuffix(file_suffix))
        for label, metrics in result["metrics"].items():
            if annotation.is_drawn(label):
                drawn_labels.add(label)
            else:
                metrics.update(dict.fromkeys(metrics, np.nan))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the mean of no value is NaN
        means = {
            label: {name: np.nanmean([result["metrics"][label][name] for result in results]) for name in metrics}
            for label, metrics in results[0]["metrics"].items()
        }
        foreground = [metrics for label, metrics in means.items() if label in drawn_labels and label != 0]
        metric_names = next(iter(means.values()))
        foreground_mean = {name: np.mean([metrics[name] for metrics in foreground]) for name in metric_names}
    for part in (*results, means, foreground_mean):
        recursive_fix_for_json_export(part)
    return {"metric_per_case": results, "mean": means, "foreground_mean": foreground_mean}
