"""A fold's directory and the files in it.

`wmcg status` must start quickly, so the modules that import torch are imported by the methods that need them.
"""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from filelock import FileLock, Timeout

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, remove_partial_files, write_json
from wmcg_nnunet.results.checksums import CorruptCheckpointError

if TYPE_CHECKING:
    from wmcg_nnunet.results.checkpoints import Checkpoint

ALL = "all"  # the fold that trains on every case
LOCK_TIMEOUT_SECONDS = 10  # the data workers of a killed run hold its lock for a moment
FINAL_CHECKPOINT_NAMES = ("checkpoint_final.safetensors", "checkpoint_final.pth")
LOCK_FILE = ".lock"
PROGRESS_FILE = "progress.json"
_DIRECTORY_PATTERN = re.compile(rf"fold_(0|[1-9][0-9]*|{ALL})")


@dataclass
class Progress:
    stage: Literal["training", "validating"]
    epoch: int
    epochs: int
    seconds_left: float | None = None
    kernels: str = ""  # describes how many calls use the custom kernels
    margin_seconds: float = 0  # by which later stages of `patch_growth` may exceed `seconds_left`


@dataclass(frozen=True)
class Fold:
    model_directory: Path
    name: str  # a number, or ALL

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Return the fold in `directory`, or None if it has any other name than a fold's, such as fold_0_backup."""
        match = _DIRECTORY_PATTERN.fullmatch(directory.name)
        return cls(directory.parent, match[1]) if match else None

    @classmethod
    def list_in(cls, model_directory: Path) -> list[Self]:
        folds = filter(None, map(cls.from_directory, model_directory.glob("fold_*/")))
        return sorted(folds, key=lambda fold: (fold.name == ALL, len(fold.name), fold.name))

    @property
    def directory(self) -> Path:
        return self.model_directory / f"fold_{self.name}"

    @property
    def validation(self) -> Path:
        return self.directory / "validation"

    @property
    def summary(self) -> Path:
        return self.validation / "summary.json"

    @property
    def console_log(self) -> Path:
        return self.directory / "console.log"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Prevent other processes from training this fold, and delete the partial files of a killed process."""
        try:
            lock = FileLock(self.directory / LOCK_FILE).acquire(LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(f"Another process is training {self.directory}. Wait for it, or stop it.") from None
        with lock:
            remove_partial_files(self.directory)
            yield

    def is_locked(self) -> bool:
        """Return whether a process holds `lock`. This needs no write access, and creates no file."""
        try:
            with (self.directory / LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # there is no lock file, or the file system has no locks
            pass
        return False

    def find_checkpoint(self, name: str = "final") -> Path:
        """Return checkpoint_<name> in whichever format exists, or else the path that training would write."""
        from wmcg_nnunet.integration.compatibility import CHECKPOINT_SUFFIXES
        from wmcg_nnunet.results import checkpoints

        return checkpoints.find_file(self.directory / f"checkpoint_{name}{CHECKPOINT_SUFFIXES[0]}")

    def list_checkpoints(self) -> list[Path]:
        return [path for name in ("final", "latest", "best") if (path := self.find_checkpoint(name)).is_file()]

    def is_trained(self) -> bool:
        return any((self.directory / name).is_file() for name in FINAL_CHECKPOINT_NAMES)

    def read_latest_metadata(self) -> "Checkpoint | None":
        """Return the metadata of the readable checkpoint with the most steps."""
        from wmcg_nnunet.results import checkpoints

        readable = []
        for path in self.list_checkpoints():
            # A fold that finishes meanwhile deletes its latest checkpoint.
            with suppress(CorruptCheckpointError, FileNotFoundError):
                readable.append(checkpoints.read_metadata(path))
        return max(readable, key=checkpoints.get_progress, default=None)

    def list_validated_masks(self) -> list[Path]:
        """Return the masks that the final validation scored, whatever the current split. Empty until it has ended."""
        if not self.is_trained() or not self.summary.is_file():
            return []
        # nnU-Net does not write the summary atomically.
        if not self.summary.read_bytes().rstrip().endswith(b"\n}"):
            return []
        cases = read_json(self.summary)["metric_per_case"]
        return sorted(self.validation / Path(case["prediction_file"]).name for case in cases)

    def clear_validation(self, file_suffix: str, cases: list[str]) -> None:
        """Delete the summary, and move the files of cases that are not in `cases` to validation_earlier."""
        from wmcg_nnunet.integration.compatibility import PROPERTIES_SUFFIXES

        self.summary.unlink(missing_ok=True)
        archive_directory = self.directory / "validation_earlier"
        for suffix in (file_suffix, ".npz", *PROPERTIES_SUFFIXES):
            for path in self.validation.glob(f"*{suffix}"):
                if path.name.removesuffix(suffix) not in cases:
                    archive_directory.mkdir(exist_ok=True)
                    path.replace(archive_directory / path.name)

    def read_mean_dice(self) -> float:
        # nnU-Net's foreground mean is NaN if any label is absent from the fold.
        return float(np.nanmean([metrics["Dice"] for metrics in read_json(self.summary)["mean"].values()]))

    def read_trainer_attributes(self) -> dict[str, str]:
        """Return the attributes that nnU-Net wrote to debug.json when training last started."""
        path = self.directory / "debug.json"
        return read_json(path) if path.is_file() else {}

    def write_progress(self, progress: Progress | None) -> None:
        """Write progress.json, or delete it if `progress` is None."""
        if progress is None:
            (self.directory / PROGRESS_FILE).unlink(missing_ok=True)
        else:
            write_json(self.directory / PROGRESS_FILE, asdict(progress), durable=False)

    def read_progress(self) -> Progress | None:
        with suppress(FileNotFoundError):
            return Progress(**read_json(self.directory / PROGRESS_FILE))
        return None
