"""Writes a mask as a 3D Slicer .seg.nrrd file, with a name and a color for each segment."""

from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np

from wmcg_nnunet.images.colors import get_label_color
from wmcg_nnunet.images.geometry import LPS_TO_RAS, get_affine_in_mm, get_array
from wmcg_nnunet.images.segments import create_layer_lookup, create_segments


def _escape_header_text(name: str) -> str:
    """Return `name` as one line of ASCII, as an NRRD header requires."""
    return " ".join(name.split()).encode("ascii", "backslashreplace").decode()


def save_slicer_segmentation(path: Path, mask: nib.Nifti1Image, label_groups: dict[str, list[int]]) -> None:
    """Write a segment for each label or region. Overlapping regions go into layers, along a first axis."""
    affine = LPS_TO_RAS @ get_affine_in_mm(mask)
    header = {
        "space": "left-posterior-superior",
        "space directions": affine[:3, :3].T,
        "space origin": affine[:3, 3],
        "kinds": ["domain"] * 3,
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    segments = create_segments(label_groups)
    voxels = get_array(mask)
    lookup = create_layer_lookup(segments)
    if lookup.shape[1] > 1:
        voxels = lookup[voxels.T].T
        header["space directions"] = np.vstack([np.full(3, np.nan), affine[:3, :3].T])
        header["kinds"] = ["list", *["domain"] * 3]
    elif any(len(segment.labels) > 1 for segment in segments):
        voxels = lookup[voxels, 0]
    for index, segment in enumerate(segments):
        fields = {
            "ID": f"Segment_{segment.value}",
            "Name": _escape_header_text(segment.name),
            "Color": " ".join(f"{component:.4f}" for component in get_label_color(segment.value)),
            "LabelValue": segment.value,
            "Layer": segment.layer,
            "Extent": " ".join(f"0 {length - 1}" for length in mask.shape),
        }
        header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
    with path.open("wb") as file:
        nrrd.write(file, voxels, header, compression_level=1)
