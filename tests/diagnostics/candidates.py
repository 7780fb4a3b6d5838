"""A benchmark candidate that a spawned process can import."""

import os
from itertools import count


def log_repeats(name, log_path):
    """Log each repeat. In the second one, candidate "e" raises an error and candidate "x" exits."""
    for index in count():
        with log_path.open("a") as log:
            print(f"{name}{index}", file=log)
        if (name, index) == ("e", 1):
            raise ValueError("injected")
        if (name, index) == ("x", 1):
            os._exit(1)
        yield {"index": index}
