"""The records of study.json."""

from typing import NotRequired, TypedDict

import numpy as np


class Result(TypedDict):
    """The scores of one arm. The result of a prediction mode has no `steps` and no `rate`."""

    title: str
    steps: NotRequired[int]
    rate: NotRequired[float]  # the initial learning rate
    seconds: NotRequired[float]  # of training
    dice: np.ndarray  # in percent, of shape (seeds, cases, labels)
