"""Recipes: named sets of settings, as TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from wmcg_nnunet.errors import InputError, format_suggestion

# The recipes are inside the package in a wheel, and at the repository root in a checkout.
_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def get_recipe_descriptions() -> dict[str, str]:
    paths = sorted(RECIPES.glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: _read_recipe_file(path)["description"] for path in paths}


def _find_recipe_file(name: str, directory: Path) -> Path:
    is_path = name.lower().endswith(".toml")
    path = directory / Path(name).expanduser() if is_path else RECIPES / f"{name}.toml"
    if not path.is_file():
        hint = f"{path} does not exist." if is_path else format_suggestion(name, get_recipe_descriptions())
        raise InputError(f"There is no recipe {name!r}. {hint}")
    return path


def _read_recipe_file(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself, through {extended_by[-1]}. Remove one `extends`.")
    try:
        recipe = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    parent = recipe.pop("extends", None)
    if parent is None:
        return recipe
    if not isinstance(parent, str):
        raise InputError(f'`extends` in {path} must name one recipe or file, such as "fast", got {parent!r}.')
    parent_path = _find_recipe_file(parent, path.parent)
    return _read_recipe_file(parent_path, (*extended_by, path.resolve())) | recipe


def read_recipe(name: str) -> dict[str, Any]:
    """Return the values of a built-in recipe or a TOML file, merged over those of the recipe that it `extends`."""
    recipe = _read_recipe_file(_find_recipe_file(name, Path()))
    return {key: value for key, value in recipe.items() if key != "description"}
