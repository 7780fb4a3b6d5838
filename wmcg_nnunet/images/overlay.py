"""Renders label maps over their scan as a PNG."""

from pathlib import Path
from typing import IO

import nibabel as nib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from wmcg_nnunet.images.colors import get_label_color
from wmcg_nnunet.images.geometry import get_array, get_spacing_in_mm, reorient_image

ABDOMEN_WINDOW = (-160, 240)  # in Hounsfield units
BODY_THRESHOLD = -500  # in Hounsfield units
# For each view: the RAS axis normal to it, and the patient's side at the left of the panel.
VIEWS = {"axial": (2, "R"), "coronal": (1, "R"), "sagittal": (0, "A")}
MAX_LEGEND_ROWS = 3
MAX_LEGEND_COLUMNS = 7
LEGEND_ROW_CHARACTERS = 170
FIGURE_SIZE = (16, 7)  # in inches
DOTS_PER_INCH = 100
COMPARISON_SIZE = (11, 6.4)  # in inches
MAX_COMPARISON_LEGEND_ENTRIES = 4
MIN_MARGIN_MM = 15  # around the compared structures
OUTLIER_RATIO = 0.02  # of the predicted voxels at each end of an axis, which a comparison may leave out
SAMPLES_PER_AXIS = 96  # for estimating the body's bounding box and the intensity window


def _extract_slice(volume: np.ndarray, axis: int, index: int, bounding_box: list[slice]) -> np.ndarray:
    """Return the cropped slice `index` along `axis` in radiological convention, with the origin at the bottom."""
    indices = tuple(index if other_axis == axis else bounds for other_axis, bounds in enumerate(bounding_box))
    return volume[indices].T[:, ::-1]


def _count_per_slice(mask: np.ndarray) -> list[np.ndarray]:
    """Return, for each axis, the number of nonzero voxels of `mask` in each slice."""
    memory_order = np.argsort(np.abs(mask.strides))[::-1]
    contiguous = np.ascontiguousarray(mask.transpose(memory_order))
    indices = np.unravel_index(np.flatnonzero(contiguous), contiguous.shape)
    return [np.bincount(indices[list(memory_order).index(axis)], minlength=mask.shape[axis]) for axis in range(3)]


def _find_display_bounds(
    intensities: np.ndarray, label_counts: list[np.ndarray]
) -> tuple[list[slice], tuple[float, float]]:
    """Return the bounding box of the body and of all slices with nonzero `label_counts`, and the intensity window."""
    steps = [max(1, length // SAMPLES_PER_AXIS) for length in intensities.shape]
    sample = intensities[:: steps[0], :: steps[1], :: steps[2]]
    is_ct = sample.min() < BODY_THRESHOLD
    low, high = ABDOMEN_WINDOW if is_ct else np.percentile(sample, (0.5, 99.5))
    threshold = BODY_THRESHOLD if is_ct else low + (high - low) / 20
    bounding_box = []
    for body_counts, step, counts in zip(_count_per_slice(sample > threshold), steps, label_counts, strict=True):
        # The scanner table is thin, so its slices stay below a tenth of the maximum.
        body_indices = np.flatnonzero(body_counts >= body_counts.max() / 10) * step
        indices = np.concatenate([body_indices, np.flatnonzero(counts)])
        bounding_box.append(slice(max(indices.min() - 3 * step, 0), indices.max() + 3 * step + 1))
    return bounding_box, (low, high)


def _list_labels(label_slice: np.ndarray) -> list[int]:
    return np.unique(label_slice[label_slice > 0]).tolist()


def _blend_labels(intensities: np.ndarray, label_slice: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Return the windowed `intensities` as uint8 RGB, with the label colors at 50% opacity."""
    low, high = window
    gray = ((intensities.astype(np.float32) - low) / max(high - low, 1e-6)).clip(0, 1)
    rgb = gray[..., None].repeat(3, -1)
    for label in _list_labels(label_slice):
        is_label = label_slice == label
        rgb[is_label] = 0.5 * rgb[is_label] + 0.5 * np.array(get_label_color(label))
    return (255 * rgb).astype(np.uint8)


def _add_legend(figure: Figure, labels: list[int], names: dict[int, str]) -> None:
    patches = [Patch(color=get_label_color(label)) for label in labels]
    captions = [names.get(label, str(label)) for label in labels]
    column_count = int(np.clip(LEGEND_ROW_CHARACTERS // (max(map(len, captions)) + 8), 1, MAX_LEGEND_COLUMNS))
    entry_count = column_count * MAX_LEGEND_ROWS
    if len(captions) > entry_count:
        captions[entry_count - 1 :] = [f"and {len(captions) - entry_count + 1} more"]
        patches[entry_count - 1 :] = [Patch(visible=False)]
    legend = figure.legend(patches, [" "] * len(captions), loc="lower center", ncols=column_count, fontsize=13)
    legend.set_frame_on(False)
    for text, caption in zip(legend.get_texts(), captions, strict=True):
        text.set(text=caption, parse_math=False)


def _show_slice(panel: Axes, rgb: np.ndarray, axis: int, spacing: np.ndarray) -> None:
    horizontal_spacing, vertical_spacing = np.delete(spacing, axis)
    panel.imshow(rgb, origin="lower", aspect=vertical_spacing / horizontal_spacing, interpolation="nearest")


def _annotate_panel(
    panel: Axes, view: str, index: int, slice_count: int, source_affine: np.ndarray, prefix: str = ""
) -> None:
    """Name the view and the patient's side. The slice with the RAS `index` is numbered as in the source file."""
    axis, left_side = VIEWS[view]
    axis_signs = {int(source_axis): sign for source_axis, sign in nib.io_orientation(source_affine)}
    slice_number = index + 1 if axis_signs[axis] > 0 else slice_count - index
    panel.text(0.01, 0.5, left_side, color="yellow", fontsize=14, transform=panel.transAxes)
    panel.set_title(f"{prefix}{view}, slice {slice_number} of {slice_count}", fontsize=13, y=1)
    panel.set_axis_off()


def save_overlay(
    target: Path | IO[bytes],
    image: nib.Nifti1Image,
    labels: nib.Nifti1Image,
    names: dict[int, str],
    title: str,
    reference: nib.Nifti1Image | None = None,
) -> None:
    """Write a PNG of the axial, coronal and sagittal slices that have the most labeled voxels.

    Args:
        target: The output path or binary file.
        image: The scan.
        labels: A label map on the grid of `image`.
        names: The legend entry of each label.
        title: The figure title.
        reference: A ground truth, drawn as contours. If given, the slices with the most errors are shown instead.
    """
    source_affine = image.affine
    image = reorient_image(image, "RAS")
    intensities = get_array(image)
    spacing = get_spacing_in_mm(image)
    mask = get_array(reorient_image(labels, "RAS"))
    reference_mask = None if reference is None else get_array(reorient_image(reference, "RAS"))
    counts_by_axis = _count_per_slice(mask != (0 if reference_mask is None else reference_mask))
    bounding_box, window = _find_display_bounds(intensities, counts_by_axis)
    extent_mm = np.multiply(intensities[tuple(bounding_box)].shape, spacing)

    figure = Figure(figsize=FIGURE_SIZE)
    margins = {"left": 0.005, "right": 0.995, "bottom": 0.13, "top": 0.89, "wspace": 0.015}
    panels = figure.subplots(1, 3, width_ratios=extent_mm[[0, 0, 1]], gridspec_kw=margins)
    visible_labels: set[int] = set()
    for panel, (view, (axis, _)) in zip(panels, VIEWS.items(), strict=True):
        counts = counts_by_axis[axis]
        index = int(counts.argmax()) if counts.any() else len(counts) // 2
        label_slice = _extract_slice(mask, axis, index, bounding_box).astype(np.intp)
        visible_labels.update(_list_labels(label_slice))
        rgb = _blend_labels(_extract_slice(intensities, axis, index, bounding_box), label_slice, window)
        _show_slice(panel, rgb, axis, spacing)
        if reference_mask is not None and min(label_slice.shape) > 1:
            reference_slice = _extract_slice(reference_mask, axis, index, bounding_box).astype(np.intp)
            for label in _list_labels(reference_slice):
                panel.contour(reference_slice == label, [0.5], colors=[get_label_color(label)], linewidths=1.5)
                visible_labels.add(label)
        _annotate_panel(panel, view, index, len(counts), source_affine)
    if visible_labels:
        _add_legend(figure, sorted(visible_labels), names)
    figure.suptitle(title, parse_math=False, fontsize=15)
    figure.savefig(target, format="png", dpi=DOTS_PER_INCH, pil_kwargs={"compress_level": 1})


def _find_comparison_bounds(
    label_counts: list[np.ndarray], predicted_counts: list[np.ndarray], spacing: np.ndarray
) -> list[slice]:
    """Return a box with equal edges in mm, as far as the grid allows, around the label and the prediction."""
    ranges = []
    for counts, other_counts in zip(label_counts, predicted_counts, strict=True):
        totals = other_counts.cumsum()
        is_inner = (totals > OUTLIER_RATIO * totals[-1]) & (totals - other_counts < (1 - OUTLIER_RATIO) * totals[-1])
        indices = np.flatnonzero((counts > 0) | is_inner)
        ranges.append([int(indices[0]), int(indices[-1])] if len(indices) else [0, len(counts) - 1])
    edge_mm = (np.ptp(ranges, axis=1) * spacing).max() + 2 * MIN_MARGIN_MM
    return [
        slice(max(int(center - radius), 0), int(center + radius) + 2)
        for center, radius in zip(np.mean(ranges, axis=1), edge_mm / 2 / spacing, strict=True)
    ]


def save_comparison(
    target: Path | IO[bytes],
    image: nib.Nifti1Image,
    labels: nib.Nifti1Image,
    prediction: nib.Nifti1Image,
    names: dict[int, str],
) -> None:
    """Write a PNG of `labels` above `prediction`, cropped to their structures. Each also has the other's outline.

    Args:
        target: The output path or binary file.
        image: The scan.
        labels: A label map on the grid of `image`, with only the structures to compare.
        prediction: The predicted map of the same structures.
        names: The legend entry of each label.
    """
    oriented_images = [reorient_image(volume, "RAS") for volume in (image, labels, prediction)]
    spacing = get_spacing_in_mm(oriented_images[0])
    intensities, *masks = map(get_array, oriented_images)
    label_counts, predicted_counts = (_count_per_slice(mask != 0) for mask in masks)
    _, window = _find_display_bounds(intensities, label_counts)
    bounding_box = _find_comparison_bounds(label_counts, predicted_counts, spacing)
    cropped_label, cropped_prediction = (mask[tuple(bounding_box)] for mask in masks)
    error_counts = _count_per_slice(cropped_label != cropped_prediction)
    # A 2D image has a single view.
    views = [view for view, (axis, _) in VIEWS.items() if min(np.delete(intensities.shape, axis)) > 1] or ["axial"]

    figure = Figure(figsize=COMPARISON_SIZE)
    margins = {"left": 0.005, "right": 0.995, "bottom": 0.09, "top": 0.95, "wspace": 0.02, "hspace": 0.13}
    panels = figure.subplots(2, len(views), squeeze=False, gridspec_kw=margins)
    visible_labels: set[int] = set()
    for column, view in zip(panels.T, views, strict=True):
        axis, _ = VIEWS[view]
        bounds = bounding_box[axis]
        # The product prefers a slice that shows the label together with the error.
        relevance = (error_counts[axis] + 1) * (label_counts[axis][bounds] + 1)
        index = bounds.start + int(relevance.argmax())
        background = _extract_slice(intensities, axis, index, bounding_box)
        slices = [_extract_slice(mask, axis, index, bounding_box).astype(np.intp) for mask in masks]
        for panel, prefix, shown, other in zip(column, ("Label: ", "Model: "), slices, slices[::-1], strict=True):
            visible_labels.update(_list_labels(shown))
            _show_slice(panel, _blend_labels(background, shown, window), axis, spacing)
            if other.any() and min(other.shape) > 1:
                panel.contour(other > 0, [0.5], colors="white", linewidths=1)
            _annotate_panel(panel, view, index, intensities.shape[axis], image.affine, prefix)
    if visible_labels:
        _add_legend(figure, sorted(visible_labels)[:MAX_COMPARISON_LEGEND_ENTRIES], names)
    figure.savefig(target, format="png", dpi=DOTS_PER_INCH, pil_kwargs={"compress_level": 1})
