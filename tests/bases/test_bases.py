from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import lebedev_rule

from wmcg_nnunet import BasisOptions, WMCGConv3d, extend_bases
from wmcg_nnunet.bases.affine import compose_transform, draw_transforms
from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.radial import create_bessel_shells, find_bessel_root
from wmcg_nnunet.bases.sampling import get_grid_offsets, sample_bases

GOLDEN = np.load(Path(__file__).parents[1] / "golden/sfb_k5.npz")
OPTIONS = st.builds(
    BasisOptions,
    basis=st.sampled_from(["sfb", "windowed", "sph"]),
    rotation=st.sampled_from(["paper", "uniform", "none"]),
    max_shear=st.sampled_from([0.0, 0.25, 0.4]),
    min_scale=st.just(1.0),
    max_scale=st.sampled_from([1.0, 2.0]),
    scale_per_axis=st.booleans(),
    voxel_size=st.sampled_from([None, (3.0, 0.76, 0.76)]),
)


def test_golden_bases():
    np.testing.assert_allclose(sample_bases(GOLDEN["matrices"], 5, 125), GOLDEN["bases"], atol=1e-6)


def test_golden_matrix():
    matrix = compose_transform(
        np.array([[0.3, -0.7]]), np.full((1, 3), 1.5), np.array([[0.1, -0.2, 0.3, -0.4, 0.5, -0.6]])
    )
    np.testing.assert_allclose(matrix[0], GOLDEN["matrices"][1], atol=1e-12)


def test_harmonics_are_orthonormal_without_condon_shortley_phase():
    points, weights = lebedev_rule(17)
    values = np.concatenate([compute_real_harmonics(degree, points.T) for degree in range(8)])
    np.testing.assert_allclose(values * weights @ values.T, np.eye(64), atol=1e-12)
    np.testing.assert_allclose(values[1:4], np.sqrt(3 / (4 * np.pi)) * points[[2, 0, 1]], atol=1e-12)


def test_shell_order_and_roots():
    assert [degree for degree, _ in islice(create_bessel_shells(np.ones(1), 5), 8)] == [0, 1, 2, 0, 3, 1, 4, 2]
    assert find_bessel_root(1, 3) == pytest.approx(3 * np.pi)
    assert find_bessel_root(2, 1) == pytest.approx(4.493409457909064)  # the first root of tan x = x


def test_sph_starts_with_gaussian_rings():
    first = sample_bases(np.eye(3)[None], 5, 1, "sph").ravel()
    expected = np.exp(-(get_grid_offsets(5) ** 2).sum(1) / (2 * 0.6**2))
    np.testing.assert_allclose(first, expected / np.linalg.norm(expected), atol=1e-7)


@given(st.sampled_from([1, 3, 5]), st.integers(0, 2**32), OPTIONS, st.data())
def test_any_draw_is_complete_orthonormal_and_nested(size, seed, options, data):
    matrices, _ = draw_transforms(3, size, seed, options)
    full = sample_bases(matrices, size, size**3, options.basis).reshape(3, size**3, -1)
    np.testing.assert_allclose(full @ full.swapaxes(1, 2), np.tile(np.eye(size**3), (3, 1, 1)), atol=1e-5)
    count = data.draw(st.integers(1, size**3))
    np.testing.assert_allclose(
        sample_bases(matrices, size, count, options.basis).reshape(3, count, -1), full[:, :count], atol=1e-6
    )


def test_draws_follow_their_distributions():
    def draw_with_options(**options):
        return draw_transforms(4000, 5, 1, BasisOptions(**options))

    matrices, shifts = draw_with_options()
    exponents = np.log2(np.linalg.det(matrices)) / 3
    assert exponents.min() >= 0
    assert exponents.max() < 1
    assert exponents.mean() == pytest.approx(0.5, abs=0.02)
    assert np.bincount(shifts.ravel()) / shifts.size == pytest.approx([0.2] * 5, abs=0.02)
    unshifted = draw_with_options(shift=False)
    assert np.array_equal(unshifted[0], matrices)
    assert not unshifted[1].any()
    assert np.linalg.cond(draw_with_options(max_shear=0)[0]) == pytest.approx(1)
    assert np.median(np.linalg.cond(draw_with_options(max_shear=0, scale_per_axis=True)[0])) > 1.2
    rigid = {"max_shear": 0, "max_scale": 1}
    assert (draw_with_options(rotation="uniform", **rigid)[0] ** 2).mean(0) == pytest.approx(
        np.full((3, 3), 1 / 3), abs=0.02
    )
    assert draw_with_options(**rigid)[0][:, 0, 2] == pytest.approx(0, abs=1e-12)


def test_first_windowed_basis_is_a_truncated_sinc():
    bases = sample_bases(np.eye(3)[None], 5, 27, "windowed").reshape(27, -1)
    radii = np.linalg.norm(get_grid_offsets(5), axis=1)
    expected = np.sinc(radii / 2.5) * (radii < 2.5)
    np.testing.assert_allclose(bases[0], expected / np.linalg.norm(expected), atol=1e-7)
    assert not bases[:, radii > 2.5].any()


def test_voxel_size_makes_bases_isotropic_in_physical_space():
    options = BasisOptions(max_shear=0, max_scale=1, shift=False, voxel_size=(1.6, 0.8, 0.8))
    for first in WMCGConv3d(4, 4, 5, groups=4, options=options).basis.filters[:, 0]:
        assert first[3, 2, 2] == pytest.approx(first[2, 4, 2])
        assert first[3, 2, 2] < 0.9 * first[2, 3, 2]


def test_frequency_weighting_scales_bases_and_supports_projection_and_extension():
    layer = WMCGConv3d(2, 2, 5, padding=2, num_bases=9, options=BasisOptions(basis="windowed", frequency_weighting=2))
    roots = np.repeat([np.pi, 4.493409, 5.763459], [1, 3, 5])  # the first zeros of j_0, j_1 and j_2
    np.testing.assert_allclose(layer.basis.filters[0].flatten(1).norm(dim=1), (np.pi / roots) ** 2, rtol=1e-5)
    extended = extend_bases(layer, 125)
    target = torch.randn(layer.kernel_shape)
    torch.testing.assert_close(extended.kernel(), layer.kernel())
    extended.project(target)
    torch.testing.assert_close(extended.kernel(), target)
    with pytest.raises(ValueError, match="no frequency"):
        BasisOptions(basis="sph", frequency_weighting=1)


def test_window_thinner_than_a_slice_includes_adjacent_slices():
    options = BasisOptions(basis="windowed", max_shear=0, max_scale=1, shift=False, voxel_size=(3.0, 0.76, 0.76))
    support = WMCGConv3d(1, 1, 5, options=options).basis.filters[0].abs().amax(0) > 1e-6
    assert support[2].all()
    assert support[1::2, 2, 2].all()
    assert support.sum() == 27
