"""Runs the installed commands' entry points in separate processes, forked from a server that has done the imports."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["preload"])
ENTRY_POINTS = entry_points(group="console_scripts")
TIMEOUT = 600


def _reduce_intensity_samples():
    """nnU-Net's fingerprint samples 10^8 intensities, however few voxels there are."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    upstream_run = DatasetFingerprintExtractor.run

    def run(extractor, *args, **kwargs):
        extractor.num_foreground_voxels_for_intensitystats = 10**6
        return upstream_run(extractor, *args, **kwargs)

    DatasetFingerprintExtractor.run = run


def skip_progress_rendering(set_attribute=setattr):
    """nnU-Net still plots its logged series, but leaves progress.png empty. Its 16 megapixels take two seconds."""
    from nnunetv2.training.logging.nnunet_logger import LocalLogger

    upstream_plot = LocalLogger.plot_progress_png

    def plot(*args, **kwargs):
        with (
            patch("matplotlib.pyplot.tight_layout"),
            patch("matplotlib.figure.Figure.savefig", lambda _, path: Path(path).touch()),
        ):
            upstream_plot(*args, **kwargs)

    set_attribute(LocalLogger, "plot_progress_png", plot)


def _run_in_child(arguments, environment, log, prepare):
    os.setsid()
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    # nnU-Net's process pools fork instead of spawning, and it sees one core.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.get_context = lambda _=None: multiprocessing.context._concrete_contexts["fork"]
    multiprocessing.cpu_count = lambda: 1
    if arguments[0] in ("nnUNetv2_plan_and_preprocess", "nnUNetv2_extract_fingerprint"):
        _reduce_intensity_samples()
    skip_progress_rendering()
    sys.argv = arguments
    if prepare:
        prepare()
    if arguments[0].endswith(".py"):
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.exit(ENTRY_POINTS[arguments[0]].load()())


class Command:
    """Runs an entry point or a Python script. `prepare` runs first, and must be importable from a helper module."""

    def __init__(self, *arguments, environment=(), prepare=None):
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name, "output")
        self._log.touch()
        self.process = SERVER.Process(
            target=_run_in_child, args=(list(map(str, arguments)), dict(environment), self._log, prepare)
        )
        self.process.start()

    @property
    def output(self):
        return self._log.read_text("utf-8")

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.process.is_alive(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def finish(self, status=0):
        """Wait for the command, assert that it exits with `status`, and return its output."""
        self.process.join(TIMEOUT)
        self.process.kill()
        assert self.process.exitcode == status, self.output[-4000:]
        return self.output


def run_entry_point(*arguments, status=0, **options):
    return Command(*arguments, **options).finish(status)
