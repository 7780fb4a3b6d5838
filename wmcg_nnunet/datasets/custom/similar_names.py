"""Finds labels whose names suggest that they are one structure."""

from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from wmcg_nnunet.datasets.custom.names import split_tokens

SIDES = {"l": "left", "lt": "left", "left": "left", "r": "right", "rt": "right", "right": "right"}
VERSION_TOKENS = {"old", "new", "copy", "final", "corrected", "edited", "auto", "manual", "orig", "v"}
MIN_SIMILARITY = 0.75


def _get_sorted_tokens(name: str) -> list[str]:
    return sorted(SIDES.get(token, token) for token in split_tokens(name))


def _are_similar(first: list[str], second: list[str], share_case: bool) -> bool:
    """Compare sorted tokens. Names that one case has both of are rarely misspellings of each other."""
    differences = set(first) ^ set(second)
    is_extension = set(first) <= set(second) or set(second) <= set(first)
    if is_extension and all(token in VERSION_TOKENS or token.isdigit() for token in differences):
        return True
    if share_case or any(token in SIDES or token.isdigit() for token in differences):
        return False
    first_text, second_text = ("".join(token for token in tokens if token in differences) for tokens in (first, second))
    return is_extension or SequenceMatcher(None, first_text, second_text).ratio() >= MIN_SIMILARITY


def find_similar_names(names: Sequence[str], names_by_case: Collection[Collection[str]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of `names` that differ in word order, an abbreviated side, a version suffix or a few letters."""
    tokens = {name: _get_sorted_tokens(name) for name in names}
    name_sets = set(map(frozenset, names_by_case))
    for first, second in combinations(names, 2):
        share_case = any(first in name_set and second in name_set for name_set in name_sets)
        if _are_similar(tokens[first], tokens[second], share_case):
            yield first, second
