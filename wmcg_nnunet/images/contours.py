"""Converts a binary slice to polygons that follow the edges of its pixels."""

import numpy as np
from scipy import ndimage

# (row, column) offsets. Each step is a right turn from the previous one, with rows counted downward.
STEPS = RIGHT, DOWN, LEFT, UP = (0, 1), (1, 0), (0, -1), (-1, 0)
# The directions in which to continue, by priority. Turning toward the interior separates diagonal neighbors.
NEXT_STEPS = {step: [STEPS[(index + turn) % 4] for turn in (1, 0, -1)] for index, step in enumerate(STEPS)}

type Point = tuple[int, int]  # (row, column) of the pixel whose upper left corner it is
type Edge = tuple[Point, Point]  # the start and the step


def _find_boundary_edges(pixels: np.ndarray) -> list[Edge]:
    """Return the directed edges with foreground on their right only. The border of `pixels` must be background."""
    upper_left = pixels[:-1, :-1]
    upper_right = pixels[:-1, 1:]
    lower_left = pixels[1:, :-1]
    lower_right = pixels[1:, 1:]
    starts = {
        RIGHT: lower_right & ~upper_right,
        DOWN: lower_left & ~lower_right,
        LEFT: upper_left & ~lower_left,
        UP: upper_right & ~upper_left,
    }
    return [
        ((row, column), step)
        for step, is_start in starts.items()
        for row, column in (np.argwhere(is_start) + 1).tolist()
    ]


def _find_keyhole_edges(pixels: np.ndarray) -> list[Edge]:
    """Return both directions of a cut from the top of each hole up to the next boundary."""
    background, _ = ndimage.label(~pixels, np.ones((3, 3)))
    edges: list[Edge] = []
    # Label 1 is the background that contains the border.
    for label, (rows, _) in enumerate(ndimage.find_objects(background)[1:], 2):
        row = rows.start
        column = int(np.argmax(background[row] == label))
        while pixels[row - 1, column - 1] and pixels[row - 1, column]:
            edges += [((row, column), UP), ((row - 1, column), DOWN)]
            row -= 1
    return edges


def _trace_polygon(first_edge: Edge, edges: set[Edge]) -> list[Point]:
    """Return the corners of the cycle that contains `first_edge`, and remove the cycle from `edges`."""
    corners = []
    cycle: list[Edge] = []
    point, step = first_edge
    while not cycle or cycle[-1] != first_edge:
        point = point[0] + step[0], point[1] + step[1]
        next_step = next(candidate for candidate in NEXT_STEPS[step] if (point, candidate) in edges)
        if next_step != step:
            corners.append(point)
        step = next_step
        cycle.append((point, step))
    edges.difference_update(cycle)
    return corners


def trace_contours(pixels: np.ndarray) -> list[np.ndarray]:
    """Return one polygon for each 4-connected component of a 2D boolean array.

    A polygon has the area of its component, and contains the centers of exactly its pixels. Each hole is joined to the
    outer boundary by a cut of zero width (DICOM's keyhole technique), so the polygons never overlap, and their union
    equals their exclusive or.

    Returns:
        The `(row, column)` indices of each polygon's corners, which are halfway between pixel centers.
    """
    if not pixels.any():
        return []
    (box,) = ndimage.find_objects(pixels.view(np.uint8))
    padded = np.pad(pixels[box], 1)
    offset = np.array([axis.start for axis in box]) - 1.5
    ordered_edges = _find_boundary_edges(padded) + _find_keyhole_edges(padded)
    edges = set(ordered_edges)
    return [np.array(_trace_polygon(edge, edges)) + offset for edge in ordered_edges if edge in edges]
