import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from commands import skip_progress_rendering
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        import triton_interpreter

        triton_interpreter.remove_overhead()
# Tests run in several processes at once.
os.environ |= {"nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "0", "OMP_NUM_THREADS": "1"}
torch.set_num_threads(1)
STARTUP_DIRECTORY = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")]))
# Their tests are the longest. At the end of a run, they would leave the other workers idle.
FIRST_DIRECTORIES = ("diagnostics", "gpu", "launch", "trainers")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `unit` each test that needs no dataset, no Triton interpreter and none of the slower markers."""
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        needs_data = not {"planned", "real_data"}.isdisjoint(item.fixturenames)
        if markers.isdisjoint({"slow", "integration", "end_to_end"}) and not needs_data and "triton" not in item.name:
            item.add_marker("unit")
    items.sort(key=lambda item: item.path.parent.name not in FIRST_DIRECTORIES)


def pytest_collection_finish():
    """The imports are done, so lower the threshold of startup/sitecustomize.py: a worker runs many tests."""
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("WMCG_TEST_DATA", ""))
    if not (directory / "abdomen_ct").is_dir():
        pytest.skip("WMCG_TEST_DATA does not name a directory with the real scans (see docs/development.md)")
    return directory


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    from workspace import Workspace

    return Workspace.planned(tmp_path_factory.mktemp("planned"))


@pytest.fixture(scope="session")
def trained(planned, tmp_path_factory):
    """Folds 0 and 1 of a model that has learned something. Tests must not modify it."""
    workspace = planned.copy(tmp_path_factory.mktemp("trained"))
    workspace.configure(
        "learned", num_epochs=2, num_iterations_per_epoch=32, base_channels=4, initial_lr=0.01, mirror_axes=[1]
    )
    for fold in (0, 1):
        workspace.train("learned", fold, "--npz")
    return workspace


@pytest.fixture
def workspace(planned, tmp_path, monkeypatch):
    """A private copy of the planned dataset, in a path with a space."""
    copy = planned.copy(tmp_path / "my study")
    for name, value in copy.environment.items():
        monkeypatch.setenv(name, value)
    skip_progress_rendering(monkeypatch.setattr)
    return copy
