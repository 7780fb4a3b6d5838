"""Makes nnU-Net's evaluation skip undrawn labels.

It would score each correct prediction of one as a false positive with Dice 0. `nnUNetv2_find_best_configuration`
ranks models and selects post-processing by those scores.
"""

from functools import wraps
from pathlib import Path
from typing import Any

from wmcg_nnunet.config.undrawn_labels import find_undrawn_labels
from wmcg_nnunet.results.summaries import summarize_cases


def apply_patch(module: Any) -> None:
    upstream_compute = module.compute_metrics_on_folder

    @wraps(upstream_compute)
    def compute_metrics_on_folder(
        folder_ref: str,
        folder_pred: str,
        output_file: str | None,
        image_reader_writer: Any,
        file_ending: str,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        undrawn_labels = find_undrawn_labels(Path(folder_ref))
        upstream_file = None if undrawn_labels else output_file
        summary = upstream_compute(
            folder_ref, folder_pred, upstream_file, image_reader_writer, file_ending, *args, **kwargs
        )
        if undrawn_labels:
            summary = summarize_cases(summary["metric_per_case"], undrawn_labels, file_ending)
            if output_file is not None:
                module.save_summary_json(summary, output_file)
        return summary

    module.compute_metrics_on_folder = compute_metrics_on_folder
