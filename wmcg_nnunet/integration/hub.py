"""Keeps case names out of the checkpoints in a package for nnU-Net's model hub.

`nnUNetv2_hub package` promises to publish no case identifier of private data, but copies the `wmcg` record as is.
"""

from functools import wraps
from pathlib import Path
from typing import Any

from wmcg_nnunet.results import checkpoints, leakage


def apply_patch(module: Any) -> None:
    upstream_save = module.save_checkpoint_file

    @wraps(upstream_save)
    def save_checkpoint_file(checkpoint: dict[str, Any], filename: str) -> None:
        if checkpoints.get_record(checkpoint):
            checkpoints.write_checkpoint(Path(filename), leakage.remove_case_names(checkpoint))
        else:
            upstream_save(checkpoint, filename)

    module.save_checkpoint_file = save_checkpoint_file
