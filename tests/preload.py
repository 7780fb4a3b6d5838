"""The imports and initializations that the fork server of commands.py does once, instead of once per command."""

import gc
from importlib import import_module

from numba.core.registry import cpu_target

MODULES = (
    "commands",
    "matplotlib.backends.backend_agg",
    "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints",
    "nnunetv2.run.run_training",
    "seaborn",
    "sklearn.model_selection",
    "torch._dynamo",
    "wmcg_nnunet.cli",
    "wmcg_nnunet.ops.block.cpu",
    "wmcg_nnunet.ops.depthwise.cpu",
    "wmcg_nnunet.ops.moments.cpu",
    "wmcg_nnunet.ops.stitching.cpu",
    "wmcg_nnunet.trainers.trainer",
)

for name in MODULES:
    import_module(name)
cpu_target.target_context.refresh()  # Numba does this before it loads its first cached kernel
gc.freeze()  # a collection in a child would copy every page of these objects
