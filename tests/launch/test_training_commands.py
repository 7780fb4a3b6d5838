import json
import os
import signal
import time
from importlib.metadata import version

import faults
import psutil
import pytest
from commands import Command, run_entry_point
from workspace import TRAINER

from wmcg_nnunet.config.catalog import VARIANTS
from wmcg_nnunet.config.recipes import get_recipe_descriptions, read_recipe
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.configure import parse_assignments, write_configuration
from wmcg_nnunet.launch.cross_validation import Job, create_slot_environments, plan_jobs, run_jobs
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.locations import Experiment
from wmcg_nnunet.trainers.preflight import check_request
from wmcg_nnunet.trainers.trainer import find_trainer


def read_configurations(workspace):
    return json.loads(workspace.plans_path.read_text())["configurations"]


def test_listings():
    assert [line.split()[0] for line in run_entry_point("wmcg", "trainers").splitlines()] == list(VARIANTS)
    assert "btcv_noshift" in run_entry_point("wmcg", "recipes")


def test_doctor_passes_here_and_fails_on_a_wrong_kernel(monkeypatch, capsys):
    from wmcg_nnunet.diagnostics.doctor import run_doctor
    from wmcg_nnunet.ops.depthwise import cpu as depthwise_cpu

    assert "Backend in torch.float32: cpu" in run_entry_point("wmcg", "doctor", "--device", "cpu")
    weight_grad = depthwise_cpu.weight_grad
    monkeypatch.setattr(depthwise_cpu, "weight_grad", lambda *arguments: 1.01 * weight_grad(*arguments))
    assert not run_doctor("cpu")
    assert "FAILED depthwise k5" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", get_recipe_descriptions())
def test_every_recipe_is_valid(workspace, recipe):
    write_configuration(workspace.plans_path, "new", "3d_fullres", read_recipe(recipe))
    plans, dataset_json = Experiment(workspace.plans_path, "new", TRAINER).read_plans_and_dataset_json()
    settings = check_request(find_trainer(TRAINER), plans, "new", 0, dataset_json)
    assert settings.num_epochs == read_recipe(recipe).get("num_epochs", 1000)


def test_configure_keeps_the_parents_settings_and_asks_for_preprocessing(workspace):
    options = "--from", "tiny", "--set", "spacing=[13,5,5]", "--set", "shift=False", "--set", "basis=sph"
    output = workspace.run("wmcg", "configure", 1, "coarse", *options)
    assert "nnUNetv2_preprocess -d 1 -plans_name nnUNetPlans -c coarse" in output
    written = read_configurations(workspace)
    assert written["coarse"]["wmcg"] == written["tiny"]["wmcg"] | {"shift": False, "basis": "sph"}
    assert "nnUNetv2_preprocess" in workspace.train("coarse", status=1)
    workspace.run("nnUNetv2_preprocess", "-d", 1, "-c", "coarse", "-np", 1)
    workspace.train("coarse")


@pytest.mark.parametrize(
    ("name", "assignment", "message"),
    [
        ("3d_fullres", "seed=1", "cannot name"),
        ("../x", "seed=1", "cannot name"),
        ("a__b", "seed=1", "cannot name"),
        ("tiny", "seed=1", "--replace"),
        ("new", "sead=1", "Did you mean 'seed'"),
        ("new", "patch_size=[1,2]", "at least 3"),
        ("new", "seed", "KEY=VALUE"),
    ],
)
def test_configure_refusals_change_nothing(workspace, name, assignment, message):
    before = read_configurations(workspace)
    with pytest.raises(InputError, match=message):
        write_configuration(workspace.plans_path, name, "3d_fullres", parse_assignments([assignment]))
    assert read_configurations(workspace) == before


def test_cv_stops_resumes_and_chains_the_extension(workspace):
    workspace.configure("tiny", num_iterations_per_epoch=15, retrain_num_epochs=1)
    arguments = "wmcg", "cv", 1, "tiny", "--folds", "0,3", "--extend", "--device", "cpu", "--jobs", 2
    first = Command(*arguments, environment=workspace.environment)
    first.wait_until(lambda: "fold 0: running epoch" in first.output and "fold 3: running epoch" in first.output)
    os.kill(first.process.pid, signal.SIGTERM)
    first.finish(143)
    workspace.run(*arguments)
    assert "Resuming" in (workspace.model() / "fold_0/console.log").read_text()
    for trainer in (TRAINER, f"{TRAINER}_BasesExt"):
        assert [workspace.is_validated(fold, trainer=trainer) for fold in range(4)] == [True, False, False, True]
    assert "running" not in workspace.run(*arguments)


def test_cv_continues_after_a_failed_fold_and_reports_it(workspace, monkeypatch):
    import subprocess
    import sys

    def start(job, slot, environment):
        job.fold.directory.mkdir(parents=True)
        job.fold.console_log.write_text("the cause\n")
        job.state = "running"
        job.process = subprocess.Popen([sys.executable, "-c", f"exit({job.fold_index == 0})"])

    monkeypatch.setattr(Job, "start", start)
    monkeypatch.setattr(Job, "finish", lambda job: setattr(job, "state", "finished"))
    jobs = plan_jobs(Experiment(workspace.plans_path, "tiny", f"{TRAINER}_BasesExt"), [0, 1])
    assert run_jobs(jobs, [{}]) == 1
    assert [job.state for job in jobs] == ["failed", "finished", "failed", "finished"]
    assert "the cause" in jobs[0].detail


def test_cv_gives_each_fold_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,7")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in create_slot_environments("cuda", None, 1)] == ["4", "GPU-ab", "7"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in create_slot_environments("cuda", [2, 2], 1)] == ["7", "7"]
    with pytest.raises(InputError, match="sees 3 GPUs"):
        create_slot_environments("cuda", [3], 1)


def test_the_folds_of_a_killed_cv_save_and_stop(workspace):
    workspace.configure("tiny", num_epochs=10_000)
    cv = Command("wmcg", "cv", 1, "tiny", "--folds", 0, "--device", "cpu", environment=workspace.environment)
    cv.wait_until(lambda: "calls use our kernels" in cv.output)
    (child,) = (p for p in psutil.Process(cv.process.pid).children() if "train" in p.cmdline())
    os.kill(cv.process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 120
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert checkpoints.get_progress(workspace.checkpoint("latest")) > (0, 0)


def test_a_recipe_extends_a_file_in_the_same_directory(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "fast"\nseed = 3')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nnum_epochs = 7')
    assert read_recipe(str(tmp_path / "mine.toml")) == read_recipe("fast") | {"seed": 3, "num_epochs": 7}
    for extends in ('"mine.toml"', '["fast", "windowed"]'):
        (tmp_path / "base.toml").write_text(f"extends = {extends}")
        with pytest.raises(InputError, match="extend"):
            read_recipe(str(tmp_path / "mine.toml"))


def test_a_description_in_another_encoding_is_named(workspace):
    path = workspace.preprocessed / "dataset.json"
    path.write_bytes(path.read_text().replace("kidney", "Niere für").encode("latin-1"))
    output = workspace.run("wmcg", "train", 1, "tiny", 0, "--device", "cpu", status=1)
    assert "UTF-8" in output
    assert "Traceback" not in output


def test_wmcg_commands_need_no_import_hook(workspace, tmp_path):
    workspace.run("wmcg", "train", 1, "tiny", 0, "--device", "cpu", prepare=faults.remove_import_hook)
    files = workspace.model(), workspace.raw / "imagesTs", "-o", tmp_path / "out"
    workspace.run("wmcg", "predict", *files, "--device", "cpu", prepare=faults.remove_import_hook)
    assert workspace.is_validated(0)
    assert (tmp_path / "out/phantom_010.nii.gz").is_file()


def test_version():
    assert run_entry_point("wmcg", "--version").split() == ["wmcg-nnunet", version("wmcg-nnunet")]
