"""The `wmcg` command. Each command imports its dependencies when it runs, so `--help` is fast."""

import atexit
import gc
import sys
from typing import Annotated

import typer

import wmcg_nnunet
from wmcg_nnunet.cli import audit, checks, data, evaluation, models, training
from wmcg_nnunet.errors import InputError

app = typer.Typer(
    help="WMCG MedNeXt for nnU-Net v2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (checks, data, training, models, evaluation, audit):
    app.add_typer(group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"wmcg-nnunet {wmcg_nnunet.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _skip_final_collection() -> None:
    # Triton's bindings print a leak report for each of their objects that is not collected.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Garbage collection among the million imported objects would take a fifth of a command's start-up and exit time.
    gc.set_threshold(1_000_000)
    atexit.register(_skip_final_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # file names need not be text
    try:
        app(prog_name="wmcg")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
