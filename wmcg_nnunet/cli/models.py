from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from wmcg_nnunet.cli.options import (
    Checkpoint,
    CheckpointName,
    Device,
    DeviceName,
    Mirror,
    Model,
    OutputDirectory,
    Postprocess,
    split_words,
)

app = Typer()


@app.command()
def predict(
    models: Annotated[
        list[Path],
        Argument(help="A model directory, or a zip file that nnU-Net exported. Several models form an ensemble."),
    ],
    scans: Annotated[
        Path, Argument(help="The scans, in NIfTI, NRRD, MetaImage or DICOM: a file, a directory or a zip file.")
    ],
    output: OutputDirectory = Path("predictions"),
    formats: Annotated[
        str,
        Option("--format", help="The formats of the masks, separated by commas: nifti, slicer, dicom-seg, rtstruct."),
    ] = "nifti",
    probabilities: Annotated[bool, Option("--probabilities", help="Also save each class's probabilities.")] = False,
    folds: Annotated[
        str | None, Option("--folds", "-f", help="The folds to ensemble, such as 0,1 or all. Default: all finished.")
    ] = None,
    fast: Annotated[
        bool, Option("--fast", help="Skip mirroring, overlap the windows less, and run one fold on empty windows.")
    ] = False,
    mirror: Mirror = True,
    postprocess: Postprocess = True,
    check_units: Annotated[
        bool, Option(help="Reject scans whose intensities or voxel sizes are far from those of the training data.")
    ] = True,
    checkpoint: Checkpoint = CheckpointName.final,
    device: Device = DeviceName.auto,
) -> None:
    """Segment scans. Writes masks in the scans' geometry, volumes, overlays, and a list of the masks to review."""
    from wmcg_nnunet.inference.batch import predict_files
    from wmcg_nnunet.inference.predictor import Predictor

    predictor = Predictor(
        models,
        device.value,
        folds=split_words(folds),
        checkpoint=checkpoint,
        mirror=mirror,
        fast=fast,
        postprocess=postprocess,
        check_units=check_units,
    )
    if predict_files(predictor, scans, output, split_words(formats.lower()), probabilities):
        raise Exit(1)


@app.command()
def export(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", help="The output file. Its suffix is .onnx for ONNX, or .pt2 for torch.export.")
    ],
    fold: Annotated[
        str | None, Option("--fold", "-f", help="The fold to export. Required if several folds are finished.")
    ] = None,
    checkpoint: Checkpoint = CheckpointName.final,
) -> None:
    """Write one fold's network as ONNX or a torch.export program, and check it against the original."""
    from wmcg_nnunet.inference.export import export_model

    shape, error = export_model(model, output, fold, checkpoint)
    print(
        f"Wrote {output}: preprocessed patches (batch, {', '.join(map(str, shape))}) to logits. Relative error "
        f"{error:.0e}."
    )


@app.command("import")
def import_weights(
    source: Annotated[Path, Argument(help="A checkpoint of the original MedNeXt implementation, or of MONAI's.")],
    output: Annotated[Path, Option("--output", "-o", help="The output file. It must not exist.")] = Path(
        "imported.pth"
    ),
) -> None:
    """Convert another implementation's MedNeXt checkpoint into a file for -pretrained_weights."""
    from wmcg_nnunet.results.importing import import_checkpoint

    print(*import_checkpoint(source, output), sep="\n")
