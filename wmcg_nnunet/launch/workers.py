"""The processes that prepare a dataset, and the lock that lets only one command do so at a time."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from nnunetv2.configuration import default_num_processes

MAX_WORKER_COUNT = 4  # nnU-Net's default for 3d_fullres, whose large cases take gigabytes each


def count_cores() -> int:
    return len(psutil.Process().cpu_affinity()) if sys.platform != "darwin" else os.cpu_count() or 1


def count_workers() -> int:
    """Return the number of cases to process at once. nnUNet_def_n_proc lowers it."""
    return max(1, min(MAX_WORKER_COUNT, count_cores(), default_num_processes))


def _exit_with_parent() -> None:
    """Without this, the workers of a killed command would keep writing, and then wait forever."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def create_executor(worker_count: int) -> Executor:
    if worker_count == 1:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _exit_with_parent)


@contextmanager
def lock_dataset(directory: Path) -> Iterator[None]:
    """Wait until no other command plans or preprocesses `directory`, a dataset in nnUNet_preprocessed."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".wmcg_lock")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process that prepares {directory.name}", flush=True)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield
