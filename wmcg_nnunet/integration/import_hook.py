"""Patches nnU-Net's modules as they are imported, since nnU-Net has no plugin interface for trainers.

`wmcg_nnunet.pth` calls `install` at every Python start-up, so this module imports only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# Maps each patched nnU-Net module to the module of this package whose `apply_patch` patches it.
PATCHES = {
    "nnunetv2.utilities.find_class_by_name": "class_search",
    "nnunetv2.inference.predict_from_raw_data": "predictor",
    "nnunetv2.ensembling.ensemble": "ensembling",
    "nnunetv2.hub.package": "hub",
    "nnunetv2.training.nnUNetTrainer.nnUNetTrainer": "upstream_trainers",
    "nnunetv2.evaluation.evaluate_predictions": "scoring",
}


class PatchingFinder:
    """An import finder that handles only the modules in `PATCHES`."""

    @classmethod
    def find_spec(cls, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in PATCHES:
            return None
        from importlib import import_module
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                import_module(f"{__package__}.{PATCHES[name]}").apply_patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def is_installed() -> bool:
    return PatchingFinder in sys.meta_path


def install() -> None:
    if not is_installed():
        sys.meta_path.insert(0, PatchingFinder)
