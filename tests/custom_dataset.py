"""A dataset as a user writes it: a reader that does not reorient, and twin structures on the left and the right."""

import json

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from workspace import Workspace

SHAPE = (16, 12, 10)
AFFINE = nib.affines.from_matvec(np.diag([2.0, 3.0, 5.0]), [-16, 7, 30])
LABELS = {"background": 0, "kidney_left": 1, "kidney_right": 2}


def make_case(seed):
    """Return an image and its mask, in RAS."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:6, 3:9, 2:8] = 1
    mask[10:14, 3:9, 2:8] = 2
    image = (mask > 0) * 150.0 + np.random.default_rng(seed).normal(0, 10, SHAPE)
    return image.astype(np.float32), mask


def save_volume(path, voxels, orientation="RAS", affine=AFFINE):
    """Store RAS `voxels` in `orientation`. This uses SimpleITK, so it is independent of the package's reorientation."""
    to_lps = np.diag([-1.0, -1, 1, 1]) @ affine
    spacing = nib.affines.voxel_sizes(affine)
    image = sitk.GetImageFromArray(voxels.T)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(to_lps[:3, 3].tolist())
    image.SetDirection((to_lps[:3, :3] / spacing).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)


def load_volume(path):
    """Return the voxels in RAS."""
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "RAS")).T


class CustomDataset(Workspace):
    def __init__(self, directory, suffix=".nii.gz"):
        super().__init__(directory)
        self.suffix = suffix

    def add_case(self, name, orientation="RAS", mask=None, mask_orientation=None):
        image, default_mask = make_case(sum(name.encode()))
        save_volume(self.raw / f"imagesTr/{name}_0000{self.suffix}", image, orientation)
        mask = default_mask if mask is None else mask
        save_volume(self.raw / f"labelsTr/{name}{self.suffix}", mask, mask_orientation or orientation)

    def add_cases(self, orientations):
        for index, orientation in enumerate(orientations):
            self.add_case(f"case_{index:02}", orientation)

    def describe(self, **entries):
        description = {"channel_names": {"0": "CT"}, "labels": LABELS, "file_ending": self.suffix}
        description["overwrite_image_reader_writer"] = "SimpleITKIO"  # the default before nnU-Net 2.9
        description["numTraining"] = len(list(self.raw.glob("labelsTr/*")))
        (self.raw / "dataset.json").write_text(json.dumps(description | entries))

    def plan_with_wmcg_planner(self):
        self.plans_path = self.preprocessed / "WMCGPlans.json"
        self.plan("-pl", "WMCGPlanner")
