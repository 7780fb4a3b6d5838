"""Makes nnU-Net's own trainers refuse a dataset with undrawn labels, which they would learn as background.

This package's trainers pass: they remove the record from the dataset.json that they hand to nnU-Net.
"""

from functools import wraps
from pathlib import Path
from typing import Any

from wmcg_nnunet.config.undrawn_labels import RECORD_KEY, UndrawnLabels
from wmcg_nnunet.errors import InputError


def apply_patch(module: Any) -> None:
    upstream_init = module.nnUNetTrainer.__init__

    @wraps(upstream_init)
    def initialize(
        self: Any, plans: dict, configuration: str, fold: int | str, dataset_json: dict, *args: Any, **kwargs: Any
    ) -> None:
        if UndrawnLabels.parse(dataset_json, Path("dataset.json")):
            raise InputError(
                f'{type(self).__name__} would learn the "{RECORD_KEY}" of dataset.json as background. Use a trainer '
                "from `wmcg trainers`, such as nnUNetTrainerUNet for nnU-Net's network."
            )
        upstream_init(self, plans, configuration, fold, dataset_json, *args, **kwargs)

    module.nnUNetTrainer.__init__ = initialize
