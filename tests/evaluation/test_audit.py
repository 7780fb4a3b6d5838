import csv
import json
import re
import shutil
from base64 import b64decode
from io import BytesIO

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from scans import ORIENTATIONS, load_voxels, save_scan
from scipy import ndimage
from scipy.spatial import distance
from typer.testing import CliRunner

from wmcg_nnunet.cli import app
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.audit.measurement import measure_case
from wmcg_nnunet.evaluation.audit.run import write_audit
from wmcg_nnunet.evaluation.masks import wrap_label_map
from wmcg_nnunet.images.geometry import reorient_image

SHAPE = (44, 32, 18)
AFFINE = np.diag([2.0, 2.0, 4.0, 1.0])
CASE_COUNT = 15
# The center and the radii of each label, in voxels. The model never finds the adrenal glands.
ELLIPSOIDS = {
    "liver": ((30, 20, 10), (9, 7, 5)),
    "spleen": ((9, 22, 10), (5, 5, 4)),
    "right kidney": ((32, 7, 6), (4, 4, 3)),
    "left kidney": ((11, 7, 6), (4, 4, 3)),
    "gallbladder": ((18, 20, 10), (2.5, 3, 2)),
    "right adrenal": ((27, 7, 13), (2, 2, 1.5)),
    "left adrenal": ((15, 7, 13), (2, 2, 1.5)),
}
LABELS = {"background": 0} | {name: label for label, name in enumerate(ELLIPSOIDS, 1)}
LAST_FOUND_LABEL = 5


def draw_case(index, error=0.0):
    """Return the label map of a case. `error` is the standard deviation of a model's error, in voxels."""
    anatomy_rng = np.random.default_rng(index)
    error_rng = np.random.default_rng([index, 1])
    voxels = np.zeros(SHAPE, np.uint8)
    points = np.indices(SHAPE).transpose(1, 2, 3, 0)
    for label, (center, radii) in enumerate(ELLIPSOIDS.values(), 1):
        center = center + anatomy_rng.uniform(-0.7, 0.7, 3) + error_rng.normal(0, error, 3)
        radii = radii * anatomy_rng.uniform(0.9, 1.1, 3) + error_rng.normal(0, error, 3)
        voxels[np.linalg.norm((points - center) / radii, axis=-1) < 1] = label
    return voxels * (voxels <= LAST_FOUND_LABEL) if error else voxels


def save_mask(voxels, path, codes=None):
    return save_scan(nib.Nifti1Image(voxels, AFFINE), path, codes)


class Dataset:
    """A raw dataset without images, and a model directory with three validated folds as nnU-Net lays them out."""

    def __init__(self, root):
        self.root = root
        self.raw = root / "nnUNet_raw/Dataset001_Abdomen"
        self.preprocessed = root / "nnUNet_preprocessed/Dataset001_Abdomen"
        self.model = root / "nnUNet_results/Dataset001_Abdomen/nnUNetTrainer__nnUNetPlans__3d_fullres"

    def write_files(self):
        for index in range(CASE_COUNT):
            save_mask(draw_case(index), self.get_label_path(index))
            save_mask(draw_case(index, 0.15), self.model / f"fold_{index % 3}/validation/case{index}.nii.gz")
        for fold in self.model.glob("fold_*"):
            cases = [{"prediction_file": str(path)} for path in fold.glob("validation/*")]
            (fold / "validation/summary.json").write_text(json.dumps({"metric_per_case": cases}, indent=4))
            torch.save({"current_epoch": 1, "network_weights": {}}, fold / "checkpoint_final.pth")
        shutil.copytree(self.raw / "labelsTr", self.preprocessed / "gt_segmentations")
        split = [{"train": [], "val": [f"case{index}" for index in range(fold, CASE_COUNT, 3)]} for fold in range(3)]
        (self.preprocessed / "splits_final.json").write_text(json.dumps(split))
        (self.model / "plans.json").write_text(
            json.dumps({"dataset_name": self.raw.name, "label_manager": "LabelManager"})
        )
        self.write_dataset_json()

    def write_dataset_json(self, **entries):
        content = {"channel_names": {"0": "CT"}, "labels": LABELS, "file_ending": ".nii.gz"} | entries
        for directory in (self.raw, self.preprocessed, self.model):
            (directory / "dataset.json").write_text(json.dumps(content))

    def get_label_path(self, index):
        return self.raw / f"labelsTr/case{index}.nii.gz"

    def edit_label(self, index, edit, codes=None):
        save_mask(edit(load_voxels(self.get_label_path(index))).astype(np.uint8), self.get_label_path(index), codes)

    def run_audit(self, **options):
        return write_audit(self.model, self.root / "audit", **{"picture_count": 0} | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    dataset = Dataset(tmp_path_factory.mktemp("audit"))
    dataset.write_files()
    return dataset


@pytest.fixture
def dataset(original, tmp_path, monkeypatch):
    root = shutil.copytree(original.root, tmp_path / "my study")
    for directory in root.iterdir():
        monkeypatch.setenv(directory.name, str(directory))
    return Dataset(root)


def relabel(mapping):
    return lambda voxels: np.array([mapping.get(value, value) for value in range(len(LABELS))])[voxels]


def shift_label(label, offset):
    return lambda voxels: np.where(ndimage.shift(voxels == label, offset, order=0), label, voxels * (voxels != label))


def cut_label(label, first_removed_slice):
    return lambda voxels: voxels * ((voxels != label) | (np.arange(SHAPE[2]) < first_removed_slice))


def list_suspects(audit):
    return {(row["case"], row["organ"], row["cause"]) for row in audit.rows if row["score"] >= 0.5}


def find_row(audit, case, organ):
    return next(row for row in audit.rows if (row["case"], row["organ"]) == (case, organ))


def test_correct_labels_have_no_suspect_even_where_dice_is_zero(dataset):
    audit = dataset.run_audit()
    assert list_suspects(audit) == set()
    assert len(audit.rows) == CASE_COUNT * len(ELLIPSOIDS)
    assert find_row(audit, "case0", "left adrenal")["dice"] == 0


def test_each_fault_is_a_suspect_with_its_cause(dataset):
    dataset.edit_label(0, relabel({3: 4, 4: 3}))
    dataset.edit_label(1, shift_label(2, (0, -3, 1)), "SPL")
    dataset.edit_label(2, relabel({5: 0}))
    dataset.edit_label(3, cut_label(1, 12), "ILP")
    dataset.edit_label(4, relabel({6: 7, 7: 6}))
    dataset.edit_label(5, relabel({7: 0}))
    audit = dataset.run_audit()
    assert list_suspects(audit) == {
        ("case0", "right kidney", "swapped"),
        ("case0", "left kidney", "swapped"),
        ("case1", "spleen", "shifted"),
        ("case2", "gallbladder", "missing"),
        ("case3", "liver", "cut short"),
        ("case4", "right adrenal", "swapped"),
        ("case4", "left adrenal", "swapped"),
        ("case5", "left adrenal", "missing"),
    }
    assert find_row(audit, "case0", "left kidney")["other_organ"] == "right kidney"
    assert "6 mm posterior, 4 mm superior" in find_row(audit, "case1", "spleen")["details"]
    assert "superior end" in find_row(audit, "case3", "liver")["details"]


def test_one_fault_has_one_suspect_row(dataset):
    dataset.edit_label(0, lambda voxels: np.roll(voxels, 3, 0))
    dataset.edit_label(1, lambda voxels: voxels[::-1])
    dataset.edit_label(2, shift_label(1, (-9, 0, 0)))  # over the gallbladder
    dataset.edit_label(3, relabel({4: 3}))
    audit = dataset.run_audit()
    causes = sorted((case, cause) for case, _, cause in list_suspects(audit))
    assert causes == [("case0", "shifted"), ("case1", "flipped"), ("case2", "shifted"), ("case3", "missing")]
    assert "All labels of the case lie 6 mm right" in find_row(audit, "case0", "liver")["details"]
    assert "flipped left-right." in find_row(audit, "case1", "liver")["details"]
    assert find_row(audit, "case2", "gallbladder")["other_organ"] == "liver"
    assert find_row(audit, "case3", "left kidney")["other_organ"] == "right kidney"


def test_resected_organ_is_not_missing(dataset):
    for path in (dataset.get_label_path(0), dataset.model / "fold_0/validation/case0.nii.gz"):
        save_mask(relabel({5: 0})(load_voxels(path)).astype(np.uint8), path)
    row = find_row(dataset.run_audit(), "case0", "gallbladder")
    assert (row["score"], row["cause"], row["dice"]) == (0, "", None)


def test_undrawn_labels_are_never_missing(dataset, tmp_path):
    dataset.edit_label(0, relabel({2: 0}))
    dataset.write_dataset_json(undrawn_labels={"case0": ["spleen"]}, undrawn_labels_sha256="0")
    copy = shutil.copytree(dataset.raw / "labelsTr", tmp_path / "corrected")
    audits = [dataset.run_audit(), dataset.run_audit(labels=copy)]
    shutil.rmtree(dataset.preprocessed)
    audits.append(dataset.run_audit(labels=copy))
    for audit in audits:
        assert list_suspects(audit) == set()
        assert len(audit.rows) == CASE_COUNT * len(ELLIPSOIDS) - 1


def test_regions_and_ignore_label(dataset):
    labels = {"background": 0, "kidneys": [3, 4], "left kidney": 4, "liver": 1, "other": [2, 5, 6, 7], "ignore": 8}
    dataset.write_dataset_json(labels=labels, regions_class_order=[3, 4, 1, 2])
    dataset.edit_label(0, lambda voxels: np.where(np.arange(SHAPE[2]) < 9, voxels, 8))
    dataset.edit_label(1, relabel({4: 3}))
    audit = dataset.run_audit(picture_count=1)
    assert list_suspects(audit) == {("case1", "left kidney", "missing")}
    assert find_row(audit, "case1", "kidneys")["label"] == "3 4"


def test_raw_labels_are_preferred_to_the_preprocessed_copy(dataset, monkeypatch):
    save_mask(np.zeros(SHAPE, np.uint8), dataset.preprocessed / "gt_segmentations/case0.nii.gz")
    assert list_suspects(dataset.run_audit()) == set()
    monkeypatch.delenv("nnUNet_raw")
    audit = dataset.run_audit()
    assert [(case, cause) for case, _, cause in list_suspects(audit)] == [("case0", "missing")]
    assert [row["cause"] for row in audit.rows if row["case"] == "case0"][:5] == ["missing"] * 5
    assert "preprocessed copy" in audit.source.notes[0]


def test_a_removed_case_is_skipped(dataset):
    (dataset.raw / "labelsTr/case1.nii.gz").unlink()
    audit = dataset.run_audit()
    assert {row["case"] for row in audit.rows} == {f"case{index}" for index in range(CASE_COUNT) if index != 1}
    assert "label was removed: 1." in audit.source.notes[0]


def test_only_validated_numbered_folds_are_audited(dataset):
    (dataset.model / "fold_1").rename(dataset.model / "fold_all")
    (dataset.model / "fold_2/checkpoint_final.pth").unlink()
    audit = dataset.run_audit()
    assert {row["case"] for row in audit.rows} == {f"case{index}" for index in range(0, CASE_COUNT, 3)}
    assert "were not audited: 1, 2." in audit.source.notes[0]
    assert "5 cases are too few" in audit.source.notes[1]
    for fold in (0, 2):
        shutil.rmtree(dataset.model / f"fold_{fold}")
    with pytest.raises(InputError, match="only the fold 'all'"):
        dataset.run_audit()


def test_command_writes_csv_and_page_and_keeps_labels_and_edits(dataset, tmp_path, monkeypatch):
    name = "=1+1<script>$x^$"
    dataset.write_dataset_json(labels={name if key == "spleen" else key: value for key, value in LABELS.items()})
    dataset.edit_label(7, relabel({2: 0}))
    label_bytes = dataset.get_label_path(7).read_bytes()
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["audit", "1", "--pictures", "1"], catch_exceptions=False)
    assert name in result.output
    assert str(dataset.raw / "labelsTr") in result.output
    assert dataset.get_label_path(7).read_bytes() == label_bytes

    rows = list(csv.DictReader((tmp_path / "audit/audit.csv").read_text("utf-8").splitlines()))
    assert list(rows[0])[:5] == ["case", "label", "organ", "score", "cause"]
    assert [rows[0][key] for key in ("case", "label", "organ", "cause")] == ["case7", "2", f"'{name}", "missing"]
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    page = (tmp_path / "audit/audit.html").read_text("utf-8")
    assert "<script>" not in page
    (encoded,) = re.findall(r'src="data:image/png;base64,([^"]+)', page)
    red, green, _ = imread(BytesIO(b64decode(encoded)))[..., :3].transpose(2, 0, 1)
    label_row, model_row = np.array_split(green > red + 0.2, [int(0.45 * len(red))])
    assert not label_row.any()
    assert model_row.mean() > 0.05

    (tmp_path / "audit/audit.csv").write_text("my notes")
    with pytest.raises(InputError, match="edited"):
        write_audit(dataset.model, tmp_path / "audit")
    shutil.copytree(dataset.model, dataset.model.with_name("other"))
    with pytest.raises(InputError, match="has 2 models"):
        write_audit("1", tmp_path / "other")


@given(st.integers(0, 99), st.tuples(*[st.integers(-2, 2)] * 3), st.sampled_from(ORIENTATIONS))
def test_translation_is_recovered_in_any_orientation(index, offset, codes):
    predicted = np.pad(draw_case(index), 2)
    labels = np.roll(predicted, offset, (0, 1, 2))
    masks = [wrap_label_map(reorient_image(nib.Nifti1Image(item, AFFINE), codes), {}) for item in (predicted, labels)]
    measured = measure_case(*masks, {"liver": [1], "kidneys": [3, 4]}, [True, True], None)
    expected_shift = offset * AFFINE.diagonal()[:3]
    np.testing.assert_array_equal([*measured.shift_mm, measured.case_shift_mm], [expected_shift] * 3)
    assert measured.dice[0] == pytest.approx(1 - distance.dice(predicted.ravel() == 1, labels.ravel() == 1))
    np.testing.assert_allclose(measured.dice + measured.shift_gain, 1, atol=0.05)
