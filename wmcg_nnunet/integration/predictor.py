"""Adds two checks to nnU-Net's predictors when they load one of this package's models.

nnU-Net verifies no checksum, and the plans.json of a model from 0.2.0 does not name a reader that reorients.
"""

import inspect
from functools import wraps
from pathlib import Path
from typing import Any

from wmcg_nnunet.config.readers import select_prediction_reader
from wmcg_nnunet.integration.compatibility import check_checkpoint_format
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.checksums import verify_checksums
from wmcg_nnunet.results.folds import ALL, Fold


def _list_checkpoints(model_training_output_dir: str, use_folds: Any, checkpoint_name: str) -> list[Path]:
    model_directory = Path(model_training_output_dir)
    if use_folds is None:
        use_folds = [fold.name for fold in Fold.list_in(model_directory) if fold.name != ALL]
    names = [use_folds] if isinstance(use_folds, str) else map(str, use_folds)
    paths = [checkpoints.find_file(Fold(model_directory, name).directory / checkpoint_name) for name in names]
    return [path for path in paths if path.is_file()]


def _check_loaded_model(predictor: Any, paths: list[Path]) -> None:
    for path in paths:
        verify_checksums(path)
    # Upstream trainers ignore the `wmcg` block, and record no orientation.
    orientation = checkpoints.get_record(checkpoints.read_metadata(paths[0])).get("orientation")
    plans = predictor.plans_manager.plans
    suffix = predictor.dataset_json["file_ending"]
    plans["image_reader_writer"] = select_prediction_reader(plans["image_reader_writer"], orientation, suffix)


def apply_patch(module: Any) -> None:
    upstream_initialize = module.nnUNetPredictor.initialize_from_trained_model_folder

    @wraps(upstream_initialize)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(upstream_initialize).bind(self, *args, **kwargs)
        arguments.apply_defaults()
        paths = _list_checkpoints(*arguments.args[1:])
        for path in paths:
            check_checkpoint_format(path)
        upstream_initialize(self, *args, **kwargs)
        if "wmcg" in self.configuration_manager.configuration:
            _check_loaded_model(self, paths)

    module.nnUNetPredictor.initialize_from_trained_model_folder = initialize
