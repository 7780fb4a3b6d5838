"""Polygons of binary slices, checked with matplotlib's point-in-polygon test and the shoelace formula."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage

from wmcg_nnunet.images.contours import trace_contours

SIZE = 11
DISTANCES = np.abs(np.indices((SIZE, SIZE)) - SIZE // 2).max(0)


def create_noise(seed, density):
    return np.random.default_rng(seed).random((SIZE, SIZE + 2)) < density


def compute_area(polygon):
    rows, columns = polygon.T
    return abs(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1)) / 2


@settings(max_examples=100)
@given(st.builds(create_noise, st.integers(0, 1000), st.sampled_from([0.1, 0.5, 0.7, 0.8, 0.95])))
@example(DISTANCES % 2 == 1)  # rings inside the holes of rings
@example(DISTANCES == 0)
@example(DISTANCES > 0)
@example(DISTANCES < 0)
@example(np.indices((5, 5)).sum(0) % 2 == 0)
def test_each_component_is_one_polygon_with_its_pixels_and_its_area(pixels):
    components, component_count = ndimage.label(pixels)
    centers = np.indices(pixels.shape).reshape(2, -1).T
    traced_labels = []
    for polygon in trace_contours(pixels):
        is_inside = Path(polygon).contains_points(centers).reshape(pixels.shape)
        label = components[is_inside][0]
        assert np.array_equal(is_inside, components == label)
        assert compute_area(polygon) == is_inside.sum()
        traced_labels.append(label)
    assert sorted(traced_labels) == list(range(1, component_count + 1))
