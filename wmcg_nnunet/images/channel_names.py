"""nnU-Net's convention for the files of a case's channels: CASE_0000, CASE_0001 and so on."""

import re
from collections.abc import Sequence
from pathlib import Path

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.files import remove_suffix

MAX_CHANNEL_COUNT = 8  # more files with consecutive numbers are treated as a numbered cohort


def split_channel_number(stem: str) -> tuple[str, int | None]:
    """Split "case_0001" into ("case", 1). A stem without four final digits has the number None."""
    match = re.fullmatch(r"(.*)_(\d{4})", stem, re.DOTALL)
    return (match[1], int(match[2])) if match else (stem, None)


def describe_channel_problem(paths: Sequence[Path], numbers: Sequence[int | None], channel_count: int) -> str:
    """Return why `paths`, with their `numbers`, are not exactly the channels of one case, or an empty string."""
    names = ", ".join(path.name for path in paths)
    if len({path.parent for path in paths}) > 1:
        return f"The channels {', '.join(map(str, paths))} are in different directories. Put them in one."
    if len(numbers) == channel_count and set(numbers) == set(range(channel_count)):
        return ""
    if channel_count == 1:
        return (
            f"The model takes 1 channel, and {names} are named as the channels of one case and share one grid. Pass "
            "only the model's channel or, if they are separate scans, rename them."
        )
    return (
        f"The model takes {channel_count} channels, as one file each from CASE_0000 to CASE_{channel_count - 1:04}, "
        f"and this case has {names}. Rename or add files to match, and pass their directory."
    )


def check_argument_order(paths: Sequence[Path], channel_file_names: Sequence[str] = ()) -> None:
    """Refuse channel arguments whose file names contradict their positions. Other names are not interpreted."""
    indices = {name.casefold(): index for index, name in enumerate(channel_file_names)}
    for index, path in enumerate(paths):
        if indices.get(remove_suffix(path.name).casefold(), index) != index:
            raise InputError(f"Argument {index + 1} is {path}. Pass {', '.join(channel_file_names)}, in that order.")
    stems, numbers = zip(*(split_channel_number(remove_suffix(path.name)) for path in paths), strict=True)
    expected = tuple(range(len(paths)))
    if numbers == expected or any(number is None or number >= max(MAX_CHANNEL_COUNT, len(paths)) for number in numbers):
        return
    is_one_case = len({(path.absolute().parent, stem.lower()) for path, stem in zip(paths, stems, strict=True)}) == 1
    if is_one_case or set(numbers) == set(expected):
        raise InputError(
            f"The channels are {', '.join(path.name for path in paths)}. Pass CASE_0000 to "
            f"CASE_{len(paths) - 1:04}, in that order."
        )
