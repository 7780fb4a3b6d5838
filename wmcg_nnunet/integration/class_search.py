"""Lets nnU-Net find this package's trainers, planner and readers by name. It searches only its own directories."""

from functools import wraps
from pkgutil import resolve_name
from typing import Any


def find_class(name: str) -> type | None:
    """Return this package's class of that name. Any other name imports none of them."""
    if name == "WMCGPlanner":
        return resolve_name("wmcg_nnunet.trainers.planner:WMCGPlanner")
    if name.startswith("WMCGReader"):
        return resolve_name("wmcg_nnunet.config.readers:create_reader_class")(name)
    if name.startswith("nnUNetTrainer") and name in resolve_name("wmcg_nnunet.config.catalog:VARIANTS"):
        return resolve_name("wmcg_nnunet.trainers.trainer:create_trainer_class")(name)
    return None


def apply_patch(module: Any) -> None:
    upstream_search = module.recursive_find_python_class

    @wraps(upstream_search)
    def recursive_find_python_class(folder: str, class_name: str, *args: Any, **kwargs: Any) -> type | None:
        return find_class(class_name) or upstream_search(folder, class_name, *args, **kwargs)

    module.recursive_find_python_class = recursive_find_python_class
