from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from wmcg_nnunet.cli.options import Device, DeviceName, Mirror, OutputDirectory, Postprocess, parse_numbers
from wmcg_nnunet.errors import InputError

app = Typer()


def _get_single_path(paths: list[Path] | None, option: str) -> Path | None:
    """Refuse a repeated option, of which the parser would otherwise keep only the last value."""
    if paths and len(set(paths)) > 1:
        raise InputError(f"{option} applies to all sources and takes one path, got {', '.join(map(str, paths))}.")
    return paths[0] if paths else None


@app.command()
def report(
    sources: Annotated[
        list[str],
        Argument(
            help="Model directories, a dataset's id (for all of its models), or directories of predicted masks. "
            "The first source is the baseline of the paired tests."
        ),
    ],
    output: OutputDirectory = Path("report"),
    labels: Annotated[
        list[Path] | None,
        Option(help="The directory of reference masks. Default: the copy in nnUNet_preprocessed."),
    ] = None,
    tolerance: Annotated[float, Option(min=0, help="The tolerance of surface Dice, in mm.")] = 1.0,
    names: Annotated[
        list[str] | None, Option("--name", help="A short name for a source. Give it once per source, in order.")
    ] = None,
    organs: Annotated[
        list[str] | None,
        Option(help="The labels to score: the path of a dataset.json, or a list such as spleen=1,kidneys=2+3."),
    ] = None,
    mappings: Annotated[
        list[str] | None,
        Option(
            "--map",
            help="Map the predicted masks' ids or segment names to the reference masks' ids, such as 5=6,7=11. "
            "A source's name as a prefix, as in NAME:liver=6, restricts the mapping to that source.",
        ),
    ] = None,
    postprocess: Postprocess = True,
    ensembles: Annotated[
        bool | None,
        Option(
            "--ensembles/--no-ensembles",
            help="Score ensembles of two models, and predict their validation cases where no probabilities are "
            "stored. Default: only the ensembles that need no prediction.",
        ),
    ] = None,
    device: Device = DeviceName.auto,
) -> None:
    """Report Dice, HD95 and surface Dice per label, with paired tests, as HTML, LaTeX, Markdown, CSV and JSON."""
    from wmcg_nnunet.evaluation.report.labeling import parse_mappings
    from wmcg_nnunet.evaluation.report.run import print_report, write_report
    from wmcg_nnunet.images.label_lists import parse_label_selection

    label_directory = _get_single_path(labels, "--labels")
    selection = parse_label_selection(organs or [])
    label_mappings = parse_mappings(mappings or [])
    result = write_report(
        sources,
        output,
        label_directory,
        tolerance,
        names or (),
        selection,
        label_mappings,
        postprocess,
        ensembles,
        device.value,
    )
    print_report(result)
    print(f"Wrote {output / 'report.html'}, with table.tex, table.md, CSV and JSON in the same directory.")


@app.command()
def robustness(
    models: Annotated[
        list[str],
        Argument(help="Model directories, or a dataset's id (for all of its models). The first model is the baseline."),
    ],
    scans: Annotated[
        list[Path] | None,
        Option(help="The test scans, in any form that `wmcg predict` reads. Default: each fold's validation cases."),
    ] = None,
    labels: Annotated[
        list[Path] | None, Option(help="A directory with a reference mask CASE.nii.gz for each scan in --scans.")
    ] = None,
    cone: Annotated[bool, Option(help="Test 13 rotations that tilt the z axis by up to 45 degrees.")] = True,
    right_angles: Annotated[bool, Option(help="Test the 24 rotations of a cube.")] = True,
    scales: Annotated[list[str] | None, Option(help="Scale factors to test, such as 0.8,1.25.")] = None,
    shears: Annotated[
        list[str] | None, Option(help="Shear angles to test in each of three planes, in degrees, such as 10,20.")
    ] = None,
    cases: Annotated[int | None, Option(min=1, help="Use only the first N cases, sorted by name.")] = None,
    mirror: Mirror = True,
    postprocess: Postprocess = True,
    output: OutputDirectory = Path("robustness"),
    device: Device = DeviceName.auto,
) -> None:
    """Measure Dice and stability of nnU-Net models on rotated, scaled and sheared scans. Run it again to resume."""
    from wmcg_nnunet.evaluation.robustness.run import measure_robustness
    from wmcg_nnunet.evaluation.robustness.summary import print_summary
    from wmcg_nnunet.evaluation.robustness.transforms import select_transforms

    scale_factors = parse_numbers(",".join(scales or []), "--scales", float) or []
    shear_angles = parse_numbers(",".join(shears or []), "--shears", float) or []
    transforms = select_transforms(cone, right_angles, scale_factors, shear_angles)
    scan_path = _get_single_path(scans, "--scans")
    label_directory = _get_single_path(labels, "--labels")
    result = measure_robustness(
        models, transforms, output, device.resolve(), scan_path, label_directory, cases, mirror, postprocess
    )
    print_summary(result)
    print(f"Wrote robustness.png, .csv and .json to {output}")


@app.command()
def equivariance(
    models: Annotated[
        list[Path] | None, Argument(help="Model directories. Without any, untrained layers are measured.")
    ] = None,
    scans: Annotated[
        Path | None, Option(help="The scans to measure on. Without them, the errors that training logged are plotted.")
    ] = None,
    layer: Annotated[
        str | None, Option(help="The name of the module whose output is measured. Default: the first hidden layer.")
    ] = None,
    output: OutputDirectory = Path("equivariance"),
    device: Device = DeviceName.auto,
) -> None:
    """Measure the mean group-equivariant error (mGE), or plot it over the epochs."""
    from wmcg_nnunet.evaluation.equivariance import measure_equivariance, plot_logged_errors

    if scans is None:
        print(f"Wrote {plot_logged_errors(models or [], output)}")
        return
    rows = measure_equivariance(models or [], scans, output, device.resolve(), layer)
    print("    raw  output RMS  normalised")
    print(*("{raw:7.4f}  {output_rms:10.3f}  {normalised:10.3f}  {name}".format(**row) for row in rows), sep="\n")
