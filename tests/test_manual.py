"""Run the manual's examples, and check its links, options, settings and speed tables against the code."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import typer
from monai.networks.nets.mednext import MedNeXt
from workspace import TINY, TRAINER

from wmcg_nnunet.cli import app
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.benchmark.results import build_tables
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.files import read_json

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
# By section title, the language and the code of the section's first block.
EXAMPLES = {
    section.partition("\n")[0]: re.search(r"```(\w+)\n(.*?)```", section, re.DOTALL).groups()
    for section in PAGES[ROOT / "docs/how-to.md"].split("\n## ")[1:]
}
EXPECTED_OUTPUT_PATTERNS = {
    "Fine-tune": "**/*__tuned/fold_0/checkpoint_final.*",
    "Start from the original MedNeXt or MONAI's": "**/*__imported/fold_0/checkpoint_final.*",
    "Post-process and ensemble": "ensemble/phantom_011.nii.gz",
    "Score a test set": "test-report/table.tex",
    "Predict from Python": "mask.nii.gz",
    "Open a result in 3D Slicer": "slicer/scan.seg.nrrd",
    "Send a model to a colleague": "masks/scan.nii.gz",
    "Log to Weights and Biases": "**/fold_4/wandb/offline-run-*/*.wandb",
    "Choose the number of data workers": "**/fold_3/checkpoint_final.*",
}


def run_shell_line(workspace, line, variables):
    """Expand `line` with Bash, and run it in a process that has the slow imports preloaded."""
    command, _, grep_arguments = line.partition(" | grep ")
    expanded = subprocess.check_output(["bash", "-uc", f"printf '%s\\0' {command}"], env=variables, text=True)
    arguments = expanded.split("\0")[:-1]
    environment = dict(variables)
    while "=" in arguments[0]:
        name, value = arguments.pop(0).split("=")
        environment[name] = value
    if "nnUNet_wandb_enabled" in environment:
        # wandb writes its log at a normal interpreter exit, which the preloaded process skips.
        output = run_command(*arguments, environment=workspace.environment | environment)
    else:
        output = workspace.run(*arguments, environment=environment)
    for expected_text in shlex.split(grep_arguments):
        assert expected_text in output


def save_monai_checkpoint(path):
    block_counts = (TINY["blocks"],) * 4
    network = MedNeXt(
        spatial_dims=3,
        init_filters=4,
        blocks_down=block_counts,
        blocks_bottleneck=1,
        blocks_up=block_counts,
        kernel_size=3,
        use_residual_connection=True,
    )
    torch.save({"state_dict": network.state_dict()}, path)


def list_anchors(markdown):
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_wmcg_commands(markdown):
    """Return the arguments of each `wmcg` command in the code blocks and inline code of `markdown`."""
    joined_lines = markdown.replace("\\\n", " ")
    commands = re.findall(r"(?:^ *|`|=\w+ |-m )wmcg(?:_nnunet)? ([a-z][^`#|\n]*)", joined_lines, re.MULTILINE)
    return [command.split() for command in commands]


@pytest.mark.parametrize("title", EXAMPLES)
def test_example_writes_its_output(trained, tmp_path, monkeypatch, title):
    language, code = EXAMPLES[title]
    workspace = trained.copy(tmp_path / "my study")
    monkeypatch.chdir(tmp_path)
    model_directory = workspace.model("learned")
    if "wmcg train" in code:
        model_directory = shutil.move(model_directory, tmp_path / "source")
        workspace.configure("learned", base_channels=4)
    if "ensemble" in title:
        workspace.configure("other")
        for fold in (0, 1):
            workspace.train("other", fold, "--npz")
    shutil.copy(workspace.raw / "imagesTs/phantom_010_0000.nii.gz", "scan.nii.gz")
    save_monai_checkpoint("model_final_checkpoint.model")
    variables = {
        "DATASET": "1",
        "CONFIG": "learned",
        "OTHER": "other",
        "PLANS": "nnUNetPlans",
        "TRAINER": TRAINER,
        "FOLDS": "0 1",
        "DEVICE": "cpu",
        "MODEL": str(model_directory),
        "RAW": str(workspace.raw),
        "WANDB_CONFIG_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
        "WANDB_DATA_DIR": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
    }

    if language == "python":
        monkeypatch.setenv("MODEL", str(model_directory))
        exec(code, {})
    else:
        for line in code.splitlines():
            run_shell_line(workspace, line, variables)

    (output_path,) = tmp_path.glob(EXPECTED_OUTPUT_PATTERNS[title])
    if output_path.suffix == ".wandb":
        assert b"oversample_foreground_percent" in output_path.read_bytes()
        assert b"train_losses" in output_path.read_bytes()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(PAGES.get(path, ""))


def test_documented_commands_and_options_exist():
    root_command = typer.main.get_command(app)
    documented_commands = [arguments for markdown in PAGES.values() for arguments in list_wmcg_commands(markdown)]
    assert documented_commands
    for name, *arguments in documented_commands:
        command = root_command.commands[name]
        if arguments and hasattr(command, "commands"):
            command = command.commands[arguments[0]]
        known_options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
        documented_options = {argument for argument in arguments if argument.startswith("-")}
        assert documented_options <= known_options, name


def test_every_setting_is_documented():
    page = PAGES[ROOT / "docs/settings.md"]
    undocumented_keys = [key for key in Settings.model_fields if f"`{key}`" not in page]
    assert undocumented_keys == []


def test_speed_tables_match_stored_runs():
    page = PAGES[ROOT / "docs/speed.md"]
    run_paths = ROOT.glob("docs/figures/benchmark*.json")
    expected_tables = [table for path in run_paths for table in build_tables(read_json(path)["rows"])]
    missing_titles = [table.title for table in expected_tables if table.to_markdown() not in page]
    assert expected_tables
    assert missing_titles == []
