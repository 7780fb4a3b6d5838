"""The exception for invalid user input, and a helper for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An error that the user can fix. The message names the cause and the fix."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or that lists all `choices` if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), choices_by_lowercase, 1)
    if matches:
        return f"Did you mean {choices_by_lowercase[matches[0]]!r}?"
    return f"Choose from: {', '.join(choices_by_lowercase.values())}."
