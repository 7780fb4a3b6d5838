from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from wmcg_nnunet.cli.options import OutputDirectory, Postprocess

app = Typer()


@app.command()
def audit(
    model: Annotated[
        str, Argument(help="The directory of a cross-validated model, or the id of a dataset that has a single model.")
    ],
    output: OutputDirectory = Path("audit"),
    labels: Annotated[
        Path | None,
        Option(
            help="The directory of labels to audit. Default: labelsTr in nnUNet_raw, or else the preprocessed copy."
        ),
    ] = None,
    pictures: Annotated[int, Option(min=0, help="The number of faults that the page shows with a picture.")] = 20,
    postprocess: Postprocess = True,
) -> None:
    """Rank the training labels that are probably wrong, with the likely cause, as HTML and CSV. No label is changed."""
    from wmcg_nnunet.evaluation.audit.run import print_audit, write_audit

    print_audit(write_audit(model, output, labels, pictures, postprocess))
    print(f"Wrote {output / 'audit.html'} and {output / 'audit.csv'}.")
