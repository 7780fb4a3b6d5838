"""Helpers that write small source directories for `wmcg convert custom`, and read its results."""

import json

import nibabel as nib
import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from scans import load_voxels, save_scan

SHAPE = (20, 18, 8)
AFFINE = nib.affines.from_matvec(np.diag([1.5, 2.0, 3.0]), [-12, 30, 7])
BOXES = {
    "liver": np.s_[2:10, 3:12, 1:6],
    "spleen": np.s_[13:18, 5:9, 2:5],
    "tumor": np.s_[4:7, 5:8, 2:4],  # within the liver
    "vessel": np.s_[8:12, 9:11, 2:4],  # half within the liver
}


def create_image(voxels, affine=AFFINE):
    return nib.Nifti1Image(voxels, affine, dtype=voxels.dtype)


def create_scan(seed):
    voxels = np.random.default_rng(seed).normal(40, 60, SHAPE).astype(np.int16)
    voxels[:, :2] = -1000
    return create_image(voxels)


def create_label_map(dtype=np.uint8, **values):
    """Fill the boxes of BOXES with `values`, in the order of the arguments."""
    voxels = np.zeros(SHAPE, dtype)
    for name, value in values.items():
        voxels[BOXES[name]] = value
    return voxels


def save_labels(path, codes=None, dtype=np.uint8, **values):
    return save_scan(create_image(create_label_map(dtype, **values)), path, codes)


def create_item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def save_dicom_file(path, sop_class, pixels=None, **tags):
    data = create_item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(entropy_srcs=[str(path)]), **tags)
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    if pixels is not None:
        data.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def save_series(directory, seed, heights=None, **tags):
    """Write `create_scan(seed)` as a CT series, and return the paths of its slices."""
    voxels = np.asarray(create_scan(seed).dataobj)
    heights = 7 + 3 * np.arange(SHAPE[2]) if heights is None else heights
    series_tags = {
        "Modality": "CT",
        "StudyInstanceUID": f"2.25.1.{seed}",
        "SeriesInstanceUID": f"2.25.2.{seed}",
        "FrameOfReferenceUID": f"2.25.3.{seed}",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [2.0, 1.5],
    }
    return [
        save_dicom_file(
            directory / f"IM{seed}-{index}",
            uid.CTImageStorage,
            np.ascontiguousarray(voxels[::-1, ::-1, index].T),
            InstanceNumber=index + 1,
            ImagePositionPatient=[12 - 1.5 * (SHAPE[0] - 1), -30 - 2 * (SHAPE[1] - 1), float(height)],
            **series_tags | tags,
        )
        for index, height in enumerate(heights)
    ]


def outline_box(box):
    """Return a rectangle along the pixel edges of each slice of `box`, in DICOM's patient coordinates."""
    x, y, z = box
    corners = np.array([(x.start, y.start), (x.stop, y.start), (x.stop, y.stop), (x.start, y.stop)]) - 0.5
    return [
        nib.affines.apply_affine(AFFINE, np.c_[corners, [index] * 4]) * (-1, -1, 1) for index in range(z.start, z.stop)
    ]


def save_contours(path, slice_path, contours_by_name):
    """Write an RTSTRUCT that refers to the series of `slice_path`. A contour of one point is of the type POINT."""
    source = pydicom.dcmread(slice_path)
    study = create_item(RTReferencedSeriesSequence=[create_item(SeriesInstanceUID=source.SeriesInstanceUID)])
    frame = create_item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    rois = [
        create_item(
            ReferencedROINumber=number,
            ContourSequence=[
                create_item(
                    ContourGeometricType="POINT" if len(points) == 1 else "CLOSED_PLANAR",
                    ContourData=np.round(points, 4).ravel().tolist(),
                )
                for points in contours
            ],
        )
        for number, contours in enumerate(contours_by_name.values(), 1)
    ]
    return save_dicom_file(
        path,
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        PatientID=source.get("PatientID"),
        SeriesInstanceUID="2.25.9",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[
            create_item(ROINumber=number, ROIName=name) for number, name in enumerate(contours_by_name, 1)
        ],
        ROIContourSequence=rois[::-1],
    )


def read_dataset_json(result):
    return json.loads((result.directory / "dataset.json").read_text())


def read_mask(result, case):
    return load_voxels(result.directory / f"labelsTr/{case}.nii.gz")


def read_structure(result, case, name):
    """Return the boolean mask of a label or region."""
    return np.isin(read_mask(result, case), read_dataset_json(result)["labels"][name])


def read_channel(result, case, index=0):
    return load_voxels(result.directory / f"imagesTr/{case}_{index:04}.nii.gz")
