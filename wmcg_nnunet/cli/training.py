import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from wmcg_nnunet.cli.options import Dataset, Device, DeviceName, Plans, Trainer, parse_numbers
from wmcg_nnunet.config.catalog import DEFAULT_TRAINER

app = Typer()
Npz = Annotated[bool, Option("--npz", help="Save the validation cases' probabilities, for nnU-Net's ensembling.")]
Pretrained = Annotated[
    Path | None,
    Option(
        "--pretrained-weights",
        "-pretrained_weights",
        help="Initialize the network from this checkpoint, fold directory or model directory.",
    ),
]
Configuration = Annotated[str, Argument(help="The name of the configuration in the plans.")]


@app.command()
def trainers() -> None:
    """List the trainers that nnUNetv2_train -tr takes."""
    from wmcg_nnunet.config.catalog import VARIANTS

    _print_descriptions({name: variant.description for name, variant in VARIANTS.items()})


def _print_descriptions(descriptions: dict[str, str]) -> None:
    width = max(map(len, descriptions))
    print(*(f"{name:{width}}  {text}" for name, text in descriptions.items()), sep="\n")


@app.command()
def recipes() -> None:
    """List the recipes that `wmcg configure` takes."""
    from wmcg_nnunet.config.recipes import get_recipe_descriptions

    _print_descriptions(get_recipe_descriptions())


@app.command()
def configure(
    dataset: Dataset,
    name: Annotated[str, Argument(help="The name of the new configuration. It gets separate model directories.")],
    recipe: Annotated[
        str | None, Option(help="The name of a recipe that `wmcg recipes` lists, or the path of a TOML file.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="A setting as KEY=VALUE, which overrides the recipe. May be repeated.")
    ] = None,
    parent: Annotated[str, Option("--from", help="The configuration to inherit from.")] = "3d_fullres",
    plans: Plans = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite an existing configuration of the same name.")] = False,
) -> None:
    """Add a named configuration to a dataset's plans, from a recipe or individual settings."""
    from wmcg_nnunet.launch.configure import add_configuration, parse_assignments

    values = parse_assignments(settings or [])
    print(*add_configuration(dataset, name, recipe, values, parent, plans, replace), sep="\n")


@app.command()
def cv(
    dataset: Dataset,
    configuration: Configuration = "3d_fullres",
    trainer: Annotated[
        str | None,
        Option(
            "--trainer", "-tr", help=f"The name of the trainer. `wmcg trainers` lists them. Default: {DEFAULT_TRAINER}."
        ),
    ] = None,
    plans: Plans = None,
    folds: Annotated[
        str | None, Option("--folds", "-f", help="The folds to train, such as 0,1. Default: every fold of the split.")
    ] = None,
    gpus: Annotated[
        str | None,
        Option(help="The GPU indices, such as 0,1,2. Repeat an index to run two folds on it. Default: all GPUs."),
    ] = None,
    extend: Annotated[bool, Option("--extend", help="After training, retrain each fold with 125 bases.")] = False,
    device: Device = DeviceName.cuda,
    jobs: Annotated[int, Option(min=1, help="The number of folds to train in parallel with --device cpu.")] = 1,
    npz: Npz = False,
    pretrained: Pretrained = None,
) -> None:
    """Plan and preprocess if that is still to do, and train the folds, one per GPU. Run it again to resume."""
    from wmcg_nnunet.launch.cross_validation import cross_validate
    from wmcg_nnunet.launch.planning import ensure_plans
    from wmcg_nnunet.results.locations import RECOMMENDED_TRAINER, Experiment
    from wmcg_nnunet.trainers.trainer import find_trainer

    # Planning takes minutes, so the options are validated before it.
    fold_indices = parse_numbers(folds, "--folds")
    gpu_indices = parse_numbers(gpus, "--gpus")
    torch_device = device.resolve()
    if trainer is None:
        trainer = DEFAULT_TRAINER
        print(f"Training {trainer}, with the paper's recipe. For your own data, add `-tr {RECOMMENDED_TRAINER}`.")
    if extend:
        trainer = trainer.removesuffix("_BasesExt") + "_BasesExt"
    find_trainer(trainer)
    experiment = Experiment(ensure_plans(dataset, plans), configuration, trainer)
    exit_status = cross_validate(experiment, torch_device, fold_indices, gpu_indices, jobs, npz, pretrained)
    if exit_status == 0:
        print(f"\nNext: wmcg report {shlex.quote(dataset)}")
        print(f"      wmcg predict {shlex.quote(str(experiment.model_directory))} SCANS -o masks")
    raise Exit(exit_status)


@app.command("status")
def print_status(dataset: Dataset) -> None:
    """Show the state, epoch, Dice and time left of every fold of a dataset's models."""
    from wmcg_nnunet.launch.status import create_status_tables
    from wmcg_nnunet.results.locations import format_training_hint
    from wmcg_nnunet.tables import print_tables

    name, tables = create_status_tables(dataset)
    if tables:
        print_tables(name, tables)
    else:
        print(f"No training of {name} has started. Next: {format_training_hint(dataset)}")


@app.command()
def train(
    dataset: Dataset,
    configuration: Configuration,
    fold: Annotated[str, Argument(help="The index of the fold, or `all` to train on every case.")],
    trainer: Trainer = DEFAULT_TRAINER,
    plans: Plans = None,
    device: Device = DeviceName.cuda,
    npz: Npz = False,
    pretrained: Pretrained = None,
    supervised: Annotated[
        bool, Option("--stop-with-parent", hidden=True, help="Save and stop when the standard input is closed.")
    ] = False,
) -> None:
    """Train or resume one fold. For several machines, run `torchrun ... -m wmcg_nnunet train ...`."""
    from wmcg_nnunet.launch.fold import stop_with_parent, train_fold
    from wmcg_nnunet.results.locations import Experiment, find_plans_file

    if supervised:
        stop_with_parent()
    experiment = Experiment(find_plans_file(dataset, plans), configuration, trainer)
    train_fold(experiment, int(fold) if fold.isdigit() else fold, device.resolve(), npz, pretrained)
