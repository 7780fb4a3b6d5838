"""The image readers that plans can name in addition to nnU-Net's readers."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

import numpy as np
import SimpleITK as sitk
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient


class ReorientingReader(SimpleITKIOWithReorient):
    """Reorients each scan to the training data's orientation, and its mask back to the scan's orientation."""

    orientation: ClassVar[str]

    def read_images(self, image_fnames: Sequence[str]) -> tuple[np.ndarray, dict]:
        return super().read_images(image_fnames, self.orientation)

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: dict) -> None:
        if seg.max() <= np.iinfo(np.uint8).max:
            super().write_seg(seg, output_fname, properties)
        else:  # nnU-Net 2.8's reorienting writer casts the labels to uint8
            SimpleITKIO.write_seg(self, seg, output_fname, properties)
            reoriented = sitk.DICOMOrient(
                sitk.ReadImage(output_fname), properties["sitk_stuff"]["original_orientation"]
            )
            sitk.WriteImage(reoriented, output_fname, True)


READER_PREFIX = "WMCGReader"


@cache
def create_reader_class(name: str) -> type[ReorientingReader]:
    """`name` is READER_PREFIX and the axis codes, such as WMCGReaderLPS."""
    return type(name, (ReorientingReader,), {"orientation": name.removeprefix(READER_PREFIX), "__module__": __name__})


def __getattr__(name: str) -> type[ReorientingReader]:
    """Let pickle find the reader classes. nnU-Net pickles them to send them to its workers."""
    if not name.startswith(READER_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return create_reader_class(name)


@cache
def find_reader_class(name: str) -> type[BaseReaderWriter]:
    """Return the reader class `name`, from nnU-Net or this package. It does not need the import hook."""
    return create_reader_class(name) if name.startswith(READER_PREFIX) else recursive_find_reader_writer_by_name(name)


def is_reorienting_reader(name: str) -> bool:
    return name.endswith("WithReorient") or name.startswith(READER_PREFIX)


def get_reorienting_reader_name(name: str, max_label: int = 0) -> str:
    """Return the variant of the reader `name` that reorients to RAS, or `name` if there is none."""
    if name == "SimpleITKIO" and max_label > np.iinfo(np.uint8).max:
        return READER_PREFIX + "RAS"
    return f"{name}WithReorient" if name in ("SimpleITKIO", "NibabelIO") else name


def select_prediction_reader(reader: str, orientation: str | None, file_ending: str) -> str:
    """Return a reader that reorients new scans to `orientation`, that of the training data."""
    if reader not in ("SimpleITKIO", "NibabelIO") or orientation is None:
        return reader
    if orientation == "RAS" and file_ending in (".nii", ".nii.gz"):
        return "NibabelIOWithReorient"  # an upstream reader, so nnU-Net finds it without the import hook too
    return READER_PREFIX + orientation
