"""Writes named configurations into a plans file, from recipes and individual settings."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wmcg_nnunet.config.catalog import DEFAULT_TRAINER
from wmcg_nnunet.config.plans import get_3d_configuration
from wmcg_nnunet.config.recipes import read_recipe
from wmcg_nnunet.config.settings import BLOCK, Count, Spacing, get_settings_block, parse_settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.launch.planning import ensure_plans
from wmcg_nnunet.launch.preprocessing import find_data_directory
from wmcg_nnunet.results.locations import RECOMMENDED_TRAINER, Experiment

UPSTREAM_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
PAPER_DATASETS = ("btcv", "pancreas")  # the first word in the names of the paper's recipes


class PlansEntries(BaseModel):
    """The upstream configuration keys that a recipe may set."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    patch_size: Annotated[list[Count], Field(min_length=3, max_length=3)] | None = None
    spacing: Spacing | None = None
    batch_size: Count | None = None
    batch_dice: bool | None = None


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value that is not valid JSON is kept as a string."""
    values = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, such as num_epochs=200, got {assignment!r}.")
        try:
            values[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            values[key] = text
    if isinstance(values.get("retrain_from"), str):
        values["retrain_from"] = str(Path(values["retrain_from"]).expanduser().absolute())
    return values


def write_configuration(
    plans_path: Path, name: str, parent: str, values: dict[str, Any], replace: bool = False
) -> bool:
    """Add a configuration that inherits from `parent`. Return whether it needs separate preprocessing."""
    if not re.fullmatch(r"[A-Za-z0-9.-]+(_[A-Za-z0-9.-]+)*", name) or name in (*UPSTREAM_CONFIGURATIONS, parent):
        raise InputError(
            f"{name!r} cannot name a new configuration. Use letters, digits, dots, hyphens and single underscores, and "
            "neither the parent's name nor one of nnU-Net's, which planning overwrites."
        )
    plans = read_json(plans_path)
    inherited = get_3d_configuration(plans, parent)
    try:
        entries = PlansEntries(**values).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]} = {values[str(problem['loc'][0])]!r}: {problem['msg']}.") from None
    # A child's block replaces its parent's block entirely, so it repeats the parent's settings.
    overrides = {key: value for key, value in values.items() if key not in PlansEntries.model_fields}
    block = get_settings_block(plans, inherited) | overrides
    parse_settings(block)
    configuration = {"inherits_from": parent, **entries, BLOCK: block}
    if inherited.get("next_stage"):
        # The next stage reads only the predictions of the configuration that is its `previous_stage`.
        configuration["next_stage"] = None
    needs_preprocessing = entries.get("spacing", inherited["spacing"]) != inherited["spacing"]
    if needs_preprocessing:
        configuration["data_identifier"] = f"{plans['plans_name']}_{name}"
    if plans["configurations"].get(name, configuration) != configuration and not replace:
        raise InputError(
            f"{plans_path.name} has another configuration named {name!r}. Choose a new name, or add --replace."
        )
    plans["configurations"][name] = configuration
    write_json(plans_path, plans)
    return needs_preprocessing


def add_configuration(
    dataset: str,
    name: str,
    recipe: str | None = None,
    settings: dict[str, Any] | None = None,
    parent: str = "3d_fullres",
    plans: str | None = None,
    replace: bool = False,
) -> list[str]:
    """Write `recipe`, overridden by `settings`, into a dataset's plans. Return the lines to print."""
    recipe_values = read_recipe(recipe) if recipe else {}
    if not (recipe_values or settings):
        raise InputError(f"No setting was given. Add `--recipe {name}` (see `wmcg recipes`) or `--set KEY=VALUE`.")
    path = ensure_plans(dataset, plans)
    existing = read_json(path)["configurations"].get(name)
    if existing and not replace and "patch_growth" not in existing.get(BLOCK, {}):
        # A script that configures and then resumes keeps working, although its recipe has since gained this setting.
        recipe_values.pop("patch_growth", None)
    values = recipe_values | (settings or {})
    needs_preprocessing = write_configuration(path, name, parent, values, replace)
    experiment = Experiment(path, name, RECOMMENDED_TRAINER)
    lines = [f"Wrote {name} to {path}. Next:", f"  {experiment.format_cv_command()}"]
    if recipe and recipe.partition("_")[0] in PAPER_DATASETS:
        paper_experiment = Experiment(path, name, DEFAULT_TRAINER)
        lines += ["Or, with the paper's optimizer and bases:", f"  {paper_experiment.format_cv_command()}"]
    lines.append("Or, for one fold with nnU-Net's commands:")
    if needs_preprocessing or not find_data_directory(experiment).is_dir():
        lines.append(f"  nnUNetv2_preprocess -d {int(path.parent.name[7:10])} -plans_name {path.stem} -c {name} -np 4")
    arguments = experiment.get_train_arguments(0)
    return [*lines, f"  nnUNetv2_train {shlex.join(arguments)}"]
