import numpy as np
import pytest
import torch
from numerics import KERNEL_DEVICE
from scipy.spatial.transform import Rotation
from scipy.stats import ks_2samp

from wmcg_nnunet.trainers.rotations import Rotations

SPACING = np.array([13.0, 4.0, 4.0])


@pytest.mark.parametrize("degrees", [40, 180])
def test_samples_match_scipys_uniform_rotations_in_physical_space(degrees):
    np.random.seed(0)
    rotations = Rotations(1.0, degrees, (0, 0), SPACING)
    matrices = np.array([rotations.sample_matrix() for _ in range(500)])
    in_mm = SPACING[:, None] * matrices / SPACING
    np.testing.assert_allclose(in_mm @ in_mm.transpose(0, 2, 1), np.broadcast_to(np.eye(3), in_mm.shape), atol=1e-9)
    uniform = np.degrees(Rotation.random(50_000, 0).magnitude())
    assert ks_2samp(np.degrees(Rotation.from_matrix(in_mm).magnitude()), uniform[uniform <= degrees]).pvalue > 0.01
    patch = np.array([12, 24, 28])
    assert (np.abs(matrices) @ patch <= rotations.get_oversized_patch(patch)).all()


@pytest.mark.parametrize("augment_on", ["workers", "device"])
@pytest.mark.parametrize(("probability", "minimum", "maximum"), [(0.0, 0, 0), (1.0, 0.3, 0.8)])
def test_all_rotations_put_the_liver_on_either_side_with_its_labels(
    workspace, augment_on, probability, minimum, maximum
):
    workspace.configure(
        "rotated",
        augment_on=augment_on,
        rotation_degrees=180.0,
        rotation_share=probability,
        batch_size=1,
        cuda_graphs=False,
    )
    trainer = workspace.trainer("rotated", device=KERNEL_DEVICE)
    trainer.initialize()
    loader = trainer.get_dataloaders()[0]
    swapped = []
    contrasts = []
    for _ in range(60):
        batch = next(loader)
        image = batch["data"][0, 0].cpu()
        labels = batch["target"][0][0, 0].cpu()
        liver, spleen = (torch.nonzero(labels == label).float() for label in (1, 2))
        if len(liver) and len(spleen):
            swapped.append(liver[:, 2].mean() < spleen[:, 2].mean())
            contrasts.append(image[labels == 1].median() - image[labels == 0].quantile(0.25))
    assert len(swapped) > 20
    assert minimum <= np.mean(swapped) <= maximum
    assert np.median(contrasts) > 1
