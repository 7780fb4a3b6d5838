from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scans import ORIENTATIONS
from scipy.ndimage import affine_transform, center_of_mass
from scipy.spatial.transform import Rotation

from wmcg_nnunet import Predictor
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.evaluation.robustness import transforms
from wmcg_nnunet.evaluation.robustness.measurement import CaseEvaluator, load_stages
from wmcg_nnunet.images.geometry import reorient_image
from wmcg_nnunet.ops.warp import get_enclosing_shape, warp_slabs, warp_volume

ALL_TRANSFORMS = (
    transforms.create_cone()
    + transforms.create_right_angles()
    + transforms.create_scales([0.6, 1.3])
    + transforms.create_shears([-20, 45])
)


def test_rotation_sets():
    cube = np.array([transform.matrix for transform in transforms.create_right_angles()])
    assert len(np.unique(cube, axis=0)) == 24
    assert set(cube.flat) == {-1, 0, 1}
    assert np.allclose(np.linalg.det(cube), 1)
    assert Counter(transform.amount for transform in transforms.create_cone()) == {0: 1, 22.5: 4, 35.3: 4, 45: 4}
    z_axes = np.array([transform.matrix[:, 2] for transform in transforms.create_cone()])
    np.testing.assert_allclose(
        np.degrees(np.arccos(z_axes[:, 2])), [transform.amount for transform in transforms.create_cone()], atol=0.05
    )
    assert len(np.unique(z_axes.round(6), axis=0)) == 13


@given(st.sampled_from(ALL_TRANSFORMS), st.tuples(*[st.integers(2, 9)] * 3), st.sampled_from([(1, 1, 1), (3, 1, 0.7)]))
def test_warp_matches_scipy_and_encloses_the_volume(transform, shape, spacing):
    matrix = transform.matrix * spacing / np.reshape(spacing, (3, 1))
    volume = torch.randn(2, *shape)
    output_shape = get_enclosing_shape(shape, matrix)
    inverse = np.linalg.inv(matrix)
    offset = (np.array(shape) - 1) / 2 - inverse @ (np.array(output_shape) - 1) / 2
    expected = [
        affine_transform(channel, inverse, offset, output_shape, order=1, mode="grid-constant") for channel in volume
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmcg_nnunet.ops.warp.CHUNK_VALUES", 200)
        np.testing.assert_allclose(warp_volume(volume, inverse, output_shape), expected, atol=1e-4)
        expected_nearest = [
            affine_transform(channel, inverse, offset, output_shape, order=1, mode="nearest") for channel in volume
        ]
        for plane_count in (1, 3):
            np.testing.assert_allclose(
                warp_slabs(volume.split(plane_count, 1), shape, inverse, output_shape), expected_nearest, atol=1e-4
            )
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * shape @ matrix.T
    assert (abs(corners) <= np.array(output_shape) / 2 + 1e-3).all()


@settings(max_examples=12)
@given(st.sampled_from(ORIENTATIONS), st.sampled_from(["RAS", "LPS", "SAR", "IRP"]), st.permutations([0, 1, 2]))
def test_marker_is_rotated_in_patient_coordinates(trained, scan_axes, model_axes, transpose):
    """The network's voxels are 13 x 4 x 4 mm, and the scan's differ from them."""
    (stage,) = load_stages(trained.model("learned"), ["0"], torch.device("cpu"), mirror=False)
    stage.model.orientation = model_axes
    stage.model.plans.plans |= {"transpose_forward": transpose, "transpose_backward": np.argsort(transpose).tolist()}
    network_inputs = []

    def record_input(voxels):
        network_inputs.append(voxels[0].numpy())
        return [voxels.expand(4, -1, -1, -1)]

    stage.preprocessor.check_units = False
    stage.predict_logits = record_input
    spacing = np.array([3.0, 4.0, 6.0])
    shape = np.array([50, 40, 30])
    marker = np.array([30.0, -20.0, 25.0])
    coordinates = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing
    values = np.float32(400 * np.exp(-((coordinates - marker) ** 2).sum(-1) / 1200) - 200)
    scan = nib.Nifti1Image(values, np.diag([*spacing, 1]))
    labels = nib.Nifti1Image(0 * values, scan.affine)
    rotation = Rotation.from_rotvec([0.4, -0.7, 0.2])
    evaluator = CaseEvaluator([stage], [reorient_image(scan, scan_axes)], labels)
    evaluator.score_transform(transforms.Transform.from_rotation("any", rotation))

    def locate_marker(volume):
        weights = (volume - max(0, volume.max() / 2)).clip(0)
        offset = (center_of_mass(weights) - (np.array(volume.shape) - 1) / 2) * stage.model.configuration.spacing
        offset_by_axis = dict(zip(model_axes, offset[np.argsort(transpose)][::-1], strict=True))
        return [
            offset_by_axis.get(positive, 0) - offset_by_axis.get(negative, 0)
            for positive, negative in ("RL", "AP", "SI")
        ]

    untransformed, control, transformed = map(locate_marker, network_inputs)
    np.testing.assert_allclose([untransformed, transformed, control], [marker, rotation.apply(marker), marker], atol=5)


def test_sheared_scan_has_the_same_mask_as_predictor(trained):
    scan, labels = make_phantom(3, (28, 24, 12), (4.0, 4.0, 13.0))
    affine = scan.affine.copy()
    affine[1, 2] = 5
    scan, labels = (nib.Nifti1Image(image.dataobj, affine) for image in (scan, labels))
    stages = load_stages(trained.model("learned"), ["0"], torch.device("cpu"), mirror=True)
    expected = np.asarray(Predictor(trained.model("learned"), "cpu", folds=[0])(scan).dataobj)
    assert expected.any()
    assert np.array_equal(CaseEvaluator(stages, [scan], labels).identity_mask, expected)
