from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from wmcg_nnunet.cli.options import Dataset, Plans
from wmcg_nnunet.errors import InputError

app = Typer()
convert = Typer(help="Convert your own scans or a public dataset into an nnU-Net dataset.", no_args_is_help=True)
app.add_typer(convert, name="convert")

Sources = Annotated[list[Path], Argument(help="The downloaded zip files, or directories with their contents.")]
DatasetId = Annotated[
    int, Option("--id", "-d", min=1, max=999, help="The id of the new dataset. No other dataset may have it.")
]


@app.command()
def check(
    dataset: Dataset,
    configuration: Annotated[
        str | None, Argument(help="The configuration whose preprocessed files are checked. Default: 3d_fullres.")
    ] = None,
    plans: Plans = None,
) -> None:
    """List every problem in a dataset's raw and preprocessed files. Exits with 1 if a problem prevents training."""
    from wmcg_nnunet.datasets.checks import check_dataset

    result = check_dataset(dataset, plans, configuration)
    for problem in result.problems:
        print(f"{'ERROR' if problem.is_error else 'WARNING'}: {problem.format()}")
    error_count = sum(problem.is_error for problem in result.problems)
    print(f"Checked {result.case_count} cases: {error_count} errors, {len(result.problems) - error_count} warnings.")
    raise Exit(1 if error_count else 0)


def _convert_dataset(converter: Callable, sources: list[Path], dataset_id: int, name: str) -> None:
    from wmcg_nnunet.results.locations import format_training_hint, get_new_raw_directory

    output_directory = get_new_raw_directory(dataset_id, name)
    print(*converter(sources, output_directory), sep="\n")
    print(f"Wrote {output_directory}. Inspect its overlays, then run:")
    print(f"  {format_training_hint(dataset_id)}")


def _split_list(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or () for part in text.split(",") if part.strip()]


def _parse_assignments(texts: list[str] | None, option: str, example: str) -> dict[str, str]:
    assignments = {}
    for part in _split_list(texts):
        name, _, value = map(str.strip, part.partition("="))
        if not name or not value or name in assignments:
            raise InputError(f"{option} takes distinct names with a value each, such as {example}, got {part!r}.")
        assignments[name] = value
    return assignments


def _parse_labels(texts: list[str] | None) -> str | dict[str, list] | None:
    parts = _split_list(texts)
    if len(parts) == 1 and "=" not in parts[0]:
        return parts[0]
    assignments = _parse_assignments(texts, "--labels", "liver=1,kidneys=2+3")
    return {name: values.split("+") for name, values in assignments.items()} or None


@convert.command()
def custom(
    source: Annotated[Path, Argument(help="A directory of scans and labels, or a CSV that lists them.")],
    dataset_id: DatasetId,
    channels: Annotated[
        list[str], Option(help="The channel names, such as CT or T1,T2. The first channel defines the voxel grid.")
    ],
    name: Annotated[str, Option(help="The dataset's name after its id.")] = "Custom",
    labels: Annotated[
        list[str] | None,
        Option(help="The names of label map values, such as liver=1,tumor=2; a dataset.json; or one name for all."),
    ] = None,
    rename: Annotated[list[str] | None, Option(help="Rename structures, such as leber=liver,hepar=liver.")] = None,
    merge: Annotated[list[str] | None, Option(help="Unite parts, such as kidney=kidney_l+kidney_r.")] = None,
    keep: Annotated[list[str] | None, Option(help="Use only these structures, such as liver,'rib*'.")] = None,
    drop: Annotated[list[str] | None, Option(help="Do not use these structures.")] = None,
    priority: Annotated[
        list[str] | None, Option(help="The structures that win an overlap, highest first. Default: the smaller one.")
    ] = None,
    missing: Annotated[
        str | None,
        Option(
            metavar="absent|not-drawn",
            help="What a missing structure means. Default: absent in a label map, and otherwise not-drawn.",
        ),
    ] = None,
    regions: Annotated[bool, Option(help="Turn nested structures into nnU-Net's regions.")] = True,
    jobs: Annotated[int | None, Option(min=1, help="The number of worker processes. Default: one per core.")] = None,
) -> None:
    """Convert your own scans and labels: NIfTI, NRRD, MetaImage, DICOM, DICOM SEG, RTSTRUCT or .seg.nrrd."""
    from wmcg_nnunet.datasets.custom.run import convert_custom
    from wmcg_nnunet.results.locations import format_training_hint
    from wmcg_nnunet.tables import print_tables

    merged_parts = _parse_assignments(merge, "--merge", "kidney=kidney_l+kidney_r")
    result = convert_custom(
        source,
        dataset_id,
        _split_list(channels),
        name=name,
        labels=_parse_labels(labels),
        rename=_parse_assignments(rename, "--rename", "leber=liver"),
        merge={merged: parts.split("+") for merged, parts in merged_parts.items()},
        keep=_split_list(keep),
        drop=_split_list(drop),
        priority=_split_list(priority),
        missing=missing,
        regions=regions,
        jobs=jobs,
    )
    print_tables(f"{len(result.training_cases)} training and {len(result.test_cases)} test cases", [result.label_table])
    for warning in result.warnings:
        print(f"WARNING: {warning}")
    print(f"Wrote {result.directory}")
    print(f"Review the cases in {result.review_page}")
    print(f"To correct them, edit {result.case_list} and pass it as SOURCE, with the same options.")
    print(f"Next: {format_training_hint(str(dataset_id))}")


@convert.command()
def btcv(sources: Sources, dataset_id: DatasetId = 17) -> None:
    """Convert BTCV, from RawData.zip or Abdomen.zip of Synapse syn3193805."""
    from wmcg_nnunet.datasets.btcv import convert_btcv

    _convert_dataset(convert_btcv, sources, dataset_id, "BTCV")


@convert.command()
def pancreas(sources: Sources, dataset_id: DatasetId = 82) -> None:
    """Convert NIH Pancreas-CT, from the scans and the labels that TCIA provides."""
    from wmcg_nnunet.datasets.pancreas import convert_pancreas

    _convert_dataset(convert_pancreas, sources, dataset_id, "Pancreas")
