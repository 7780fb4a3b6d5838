"""Reads and writes checkpoints: nnU-Net's format, plus a `wmcg` record. docs/checkpoints.md describes it."""

import json
import pickle
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write
from wmcg_nnunet.integration.compatibility import CHECKPOINT_SUFFIXES, check_checkpoint_format
from wmcg_nnunet.results.checksums import CorruptCheckpointError, copy_with_checksum, verify_checksums

FORMAT_VERSION = 2  # of a .safetensors file; a .pth file has format 1
RECORD_KEY = "wmcg"
AVERAGE_KEY = "wmcg_average"
METADATA_KEYS = (
    "trainer_name",
    "init_args",
    "current_epoch",
    "logging",
    "inference_allowed_mirroring_axes",
    RECORD_KEY,
)

Checkpoint = dict[str, Any]

_numpy_scalar = np.float64(0).__reduce__()[0]
# nnU-Net's checkpoints hold NumPy scalars; NumPy 1 kept their constructor in another module.
_NUMPY_SCALARS: list[Any] = [
    _numpy_scalar,
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefdU"},
]


def find_file(path: Path) -> Path:
    """Return `path`, or if it is missing, the existing checkpoint of the same name in the other format."""
    if path.is_file() or path.suffix not in CHECKPOINT_SUFFIXES:
        return path
    return next(filter(Path.is_file, map(path.with_suffix, CHECKPOINT_SUFFIXES)), path)


def _load_pickle(path: Path) -> Any:
    """Load a torch file with memory-mapped tensors, which are read only when they are used."""
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not loaded, because it contains Python objects that could run code.") from error
    except (RuntimeError, EOFError, OSError) as error:
        raise CorruptCheckpointError(path) from error


def _load_safetensors(path: Path, keys: Sequence[str] | None) -> Any:
    from nnunetv2.utilities import checkpoints as upstream
    from safetensors import SafetensorError

    try:
        if upstream.read_checkpoint_metadata(str(path)).get("format") != upstream.FORMAT_NAME:
            return upstream.load_network_weights(str(path))
        return upstream.load_checkpoint_file(str(path), keys=keys)
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise CorruptCheckpointError(path) from error
    except ValueError as error:
        raise InputError(str(error)) from error


def load_file(path: Path, metadata_only: bool = False) -> Any:
    """Return the content of any .safetensors or torch file, after verifying it. It never runs code from the file."""
    check_checkpoint_format(path)
    verify_checksums(path, metadata_only)
    if path.suffix == ".safetensors":
        return _load_safetensors(path, METADATA_KEYS if metadata_only else None)
    return _load_pickle(path)


def _check_format_version(path: Path, checkpoint: Checkpoint) -> None:
    version = get_record(checkpoint).get("format_version", 1)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade wmcg-nnunet."
        )


def read_checkpoint(path: Path | str) -> Checkpoint:
    """Load a checkpoint of any released format, on the CPU."""
    path = find_file(Path(path))
    checkpoint = load_file(path)
    if not isinstance(checkpoint, dict) or "network_weights" not in checkpoint:
        raise InputError(
            f"{path} is not an nnU-Net v2 checkpoint. Use one that nnUNetv2_train wrote, or convert another "
            "implementation's MedNeXt checkpoint with `wmcg import`."
        )
    _check_format_version(path, checkpoint)
    if AVERAGE_KEY in checkpoint:
        checkpoint[RECORD_KEY]["average"] = checkpoint.pop(AVERAGE_KEY)
    return checkpoint


@lru_cache(maxsize=64)
def _read_metadata_once(path: Path, *file_version: int) -> Checkpoint:
    checkpoint = load_file(path, metadata_only=True)
    if not isinstance(checkpoint, dict) or "current_epoch" not in checkpoint:
        raise CorruptCheckpointError(path)
    _check_format_version(path, checkpoint)
    get_record(checkpoint).pop("average", None)
    return {key: checkpoint[key] for key in METADATA_KEYS if key in checkpoint}


def read_metadata(path: Path) -> Checkpoint:
    """Return a checkpoint's entries that hold no tensors. The result is cached, so do not modify it."""
    status = path.stat()
    return _read_metadata_once(path, status.st_ino, status.st_size, status.st_mtime_ns)


def _save_pickle(path: Path, checkpoint: Checkpoint) -> None:
    if record := get_record(checkpoint):
        checkpoint = checkpoint | {RECORD_KEY: record | {"format_version": 1}}
    with path.open("wb") as file:
        torch.save(checkpoint, file)


def _save_safetensors(path: Path, checkpoint: Checkpoint) -> None:
    from nnunetv2.utilities import checkpoints as upstream

    if record := get_record(checkpoint):
        # Outside the record, the average is not loaded with the metadata.
        record = record | {"format_version": FORMAT_VERSION}
        average = record.pop("average", [])
        if step_count := get_optimizer_step_count(checkpoint):
            record["optimizer_step_count"] = step_count
        checkpoint = checkpoint | {RECORD_KEY: record, AVERAGE_KEY: average}
    if path.stem.endswith("checkpoint_final"):
        checkpoint = upstream.without_training_state(checkpoint)
    plain_path = path.with_suffix(".plain.safetensors")
    try:
        upstream.save_checkpoint_file(checkpoint, str(plain_path))
        copy_with_checksum(plain_path, path)
    finally:
        plain_path.unlink(missing_ok=True)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write atomically and durably, in the format that the suffix of `path` names."""
    check_checkpoint_format(path)
    try:
        with atomic_write(path) as temporary_path:
            if path.suffix == ".safetensors":
                _save_safetensors(temporary_path, checkpoint)
            else:
                _save_pickle(temporary_path, checkpoint)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise InputError(
            f"Could not write {path} ({error.__context__ or error}). The previous checkpoint is intact. "
            "Free disk space, then run the same command to resume."
        ) from error


def get_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return this package's entry, which is empty in the checkpoint of an upstream trainer."""
    return checkpoint.get(RECORD_KEY, {})


def get_optimizer_step_count(checkpoint: Checkpoint) -> int | None:
    """Return the number of steps that were not skipped, if the optimizer counts them."""
    first_state = checkpoint.get("optimizer_state", {}).get("state", {}).get(0, {})
    return int(first_state["step"]) if "step" in first_state else get_record(checkpoint).get("optimizer_step_count")


def get_progress(checkpoint: Checkpoint) -> tuple[int, int]:
    """Return the number of finished epochs, and of finished steps in the next one."""
    return checkpoint["current_epoch"], len(get_record(checkpoint).get("epoch_losses", ()))
