"""The directory layouts and case lists that `wmcg convert custom` takes."""

import csv
import json

import nibabel as nib
import numpy as np
import pytest
from custom_sources import (
    BOXES,
    create_image,
    create_label_map,
    create_scan,
    outline_box,
    read_channel,
    read_dataset_json,
    read_mask,
    save_contours,
    save_labels,
    save_series,
)
from scans import ORIENTATIONS, add_hidden_files, load_voxels, save_scan

from wmcg_nnunet.config.undrawn_labels import find_undrawn_labels
from wmcg_nnunet.datasets.checks import check_raw_dataset
from wmcg_nnunet.errors import InputError

LABEL_MAP = create_label_map(liver=1, spleen=2)


def assert_cases_equal_sources(result, names, channel_count=1):
    """The case at index n has the scans with the seeds n, 10 + n and so on."""
    assert result.training_cases == names
    assert read_dataset_json(result)["labels"] == {"background": 0, "liver": 1, "spleen": 2}
    for seed, name in enumerate(names):
        assert np.array_equal(read_mask(result, name), LABEL_MAP)
        for channel in range(channel_count):
            assert np.array_equal(read_channel(result, name, channel), load_voxels(create_scan(10 * channel + seed)))


def read_case_list(result):
    with result.case_list.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("image", "labels", "name"),
    [
        ("images/a{n}.nii.gz", "labels/A{n}.nii", "a{n}"),
        ("imagesTr/liver_00{n}_0000.nii.gz", "labelsTr/liver_00{n}.nii.gz", "liver_00{n}"),
        ("images/case_000{n}.nii.gz", "labels/case_000{n}.nii.gz", "case_000{n}"),
        ("Training/img/img000{n}.nii.gz", "Training/label/label000{n}.nii.gz", "img000{n}"),
        ("volume-{n}.nii", "segmentation-{n}.nii", "volume-{n}"),
        ("Müller {n}.nii.gz", "Müller {n}_seg.nii.gz", "Muller_{n}"),
        ("case_0000{n}/imaging.nii.gz", "case_0000{n}/segmentation.nii.gz", "case_0000{n}"),
        ("my files/x{n}.nii.gz", "expert/x{n}.nii.gz", "x{n}"),
        ("CT/{n}.nii.gz", "Ground Truth/{n}_mask.nii.gz", "case_{n}"),
        ("s{n}/abdomen.nii.gz", "s{n}/organs.nii.gz", "s{n}_abdomen"),
        ("sub-0{n}/anat/sub-0{n}_ct.nii.gz", "labels/sub-0{n}/anat/sub-0{n}_seg.nii.gz", "sub-0{n}_anat"),
    ],
)
def test_label_maps_are_paired_by_name(convert, source, image, labels, name):
    for n in range(2):
        save_scan(create_scan(n), source / image.format(n=n), ORIENTATIONS[7 * n + 3])
        save_labels(source / labels.format(n=n), ORIENTATIONS[20 + n], (np.uint8, np.float32)[n], liver=1, spleen=2)
    (source / "notes.txt").write_text("Delivered on Monday.")
    add_hidden_files(source)
    result = convert(source, labels={"liver": 1, "spleen": 2})
    assert_cases_equal_sources(result, [name.format(n=n) for n in range(2)])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("s{n}/ct.nii.gz", "s{n}/segmentations/{structure}.nii.gz"),
        ("s{n}/CT.nii.gz", "s{n}/{structure}.nii.gz"),
        ("s{n}/s{n}_ct.nii.gz", "s{n}/s{n}_{structure}_mask.nii.gz"),
        ("images/s{n}.nii.gz", "labels/s{n}/{structure}.nii.gz"),
        ("images/s{n}.nii.gz", "labels/{structure}/s{n}.nii.gz"),
        ("images/s{n}.nii.gz", "labels/s{n}_{structure}.nii.gz"),
        ("s{n}.nii.gz", "{structure}_s{n}.nii.gz"),
    ],
)
def test_masks_of_any_value_are_named_by_their_files(convert, source, image, mask):
    for n, (value, spell) in enumerate([(255, str.lower), (1, str.lower), (-0.5, str.upper)]):
        save_scan(create_scan(n), source / image.format(n=n))
        for structure in ("spleen", "liver"):
            path = source / mask.format(n=n, structure=spell(structure))
            save_labels(path, ORIENTATIONS[5 * n], np.float32, **{structure: value})
    result = convert(source)
    assert_cases_equal_sources(result, ["s0", "s1", "s2"])
    assert_cases_equal_sources(convert(result.case_list), ["s0", "s1", "s2"])


@pytest.mark.parametrize(
    ("images", "labels", "file_names"),
    [
        (["s{n}/t1.nii.gz", "s{n}/T1ce.nii", "s{n}/FLAIR.nii.gz"], "s{n}/seg.nii.gz", ["t1", "T1ce"]),
        (["s{n}/s{n}_t1.nii.gz", "s{n}/s{n}_t1ce.nii.gz"], "s{n}/s{n}_seg.nii.gz", None),
        (["s{n}/T1_mprage.nii.gz", "s{n}/T1ce_gd.nii.gz"], "s{n}/mask.nii.gz", ["T1_mprage", "T1ce_gd"]),
        (["imagesTr/s{n}_0000.nii.gz", "imagesTr/s{n}_0001.nii.gz"], "labelsTr/s{n}.nii.gz", None),
        (["T1/s{n}.nii.gz", "T1ce/s{n}.nii.gz"], "masks/s{n}.nii.gz", None),
    ],
)
def test_channels_are_found_by_name_or_number(convert, source, images, labels, file_names):
    for n in range(2):
        for channel, image in enumerate(images):
            save_scan(create_scan(10 * channel + n), source / image.format(n=n), ORIENTATIONS[9 * channel])
        save_labels(source / labels.format(n=n), liver=1, spleen=2)
    result = convert(source, channels="T1,T1ce", labels={"liver": 1, "spleen": 2})
    assert_cases_equal_sources(result, ["s0", "s1"], channel_count=2)
    assert read_dataset_json(result).get("channel_file_names") == file_names
    assert any("FLAIR" in warning for warning in result.warnings) == (len(images) == 3)


def test_a_decathlon_task_has_4d_channels_label_names_and_test_cases(convert, source):
    for n, directory in enumerate(["imagesTr", "imagesTr", "imagesTs"]):
        voxels = np.stack([load_voxels(create_scan(10 * channel + n)) for channel in range(2)], -1)
        save_scan(create_image(voxels), source / f"Task01/{directory}/brain_{n}.nii.gz")
    for n in range(2):
        save_labels(source / f"Task01/labelsTr/brain_{n}.nii.gz", liver=1, spleen=2)
    labels = {"0": "background", "1": "liver", "2": "spleen"}
    (source / "Task01/dataset.json").write_text(json.dumps({"labels": labels}))
    for result in (first := convert(source, channels="T1,T2"), convert(first.case_list, channels="T1,T2")):
        assert_cases_equal_sources(result, ["brain_0", "brain_1"], channel_count=2)
        assert (result.directory / "imagesTs/brain_2_0001.nii.gz").is_file()


def test_labeled_test_cases_are_not_trained_on(convert, source):
    for n, subset in enumerate(["train", "train", "test"]):
        save_scan(create_scan(n), source / f"{subset}/images/a{n}.nii.gz")
        save_labels(source / f"{subset}/labels/a{n}.nii.gz", liver=1, spleen=2)
    result = convert(source, labels={"liver": 1, "spleen": 2})
    assert_cases_equal_sources(result, ["a0", "a1"])
    assert np.array_equal(load_voxels(result.directory / "labelsTs/a2.nii.gz"), LABEL_MAP)

    save_labels(source / "test/labels/a2.nii.gz", liver=1)
    result = convert(source, labels={"liver": 1, "spleen": 2}, missing="not-drawn")
    assert list(find_undrawn_labels(result.directory / "labelsTs").get_annotation("a2").undrawn) == ["spleen"]
    assert not check_raw_dataset(result.directory).problems


def test_a_mask_keeps_a_number_that_equals_its_case(convert, source):
    for n in (1, 2):
        save_scan(create_scan(n), source / f"test data/{n}/ct.nii")
        save_labels(source / f"test data/{n}/rib_1.nii", liver=1)
        save_labels(source / f"test data/{n}/rib_2.nii", spleen=1)
    result = convert(source)
    assert read_dataset_json(result)["labels"] == {"background": 0, "rib_1": 1, "rib_2": 2}
    assert result.training_cases == ["case_1", "case_2"]


def test_dicom_labels_select_their_series_and_no_identifier_reaches_the_dataset(convert, source):
    contours = {"Spleen": outline_box(BOXES["spleen"]), "Liver": outline_box(BOXES["liver"]), "Iso": [[[0, 0, 7]]]}
    patients = [("Meier^Anna", "ZX4711"), ("Meier^Anna", "ZX4711"), ("Okafor^Ben", "ZX0815")]
    for seed, (name, patient_id) in enumerate(patients):
        directory = source / f"{name}_{patient_id}" / f"study {seed}"
        tags = {"PatientName": name, "PatientID": patient_id}
        slices = save_series(directory, seed, **tags)
        save_series(directory if seed else directory / "other", 50 + seed, **tags)
        save_contours(source / f"plans/RS{9 - seed}.dcm", slices[0], contours)
    result = convert(source, rename={"Liver": "liver", "Spleen": "spleen"})
    assert_cases_equal_sources(result, ["case_001", "case_002", "case_003"])
    assert not result.test_cases
    folds = json.loads((result.directory / "splits_final.json").read_text())
    assert sorted(fold["val"] for fold in folds) == [["case_001", "case_002"], ["case_003"]]

    edited = source.parent / "edited.csv"
    edited.write_text(result.case_list.read_text().replace("case_001", "MEIER_a").replace("case_003", "p-zx0815"))
    result = convert(edited, rename={"Liver": "liver", "Spleen": "spleen"})
    assert_cases_equal_sources(result, ["case_001", "case_002", "case_003"])
    for path in (path for path in result.directory.rglob("*") if path.is_file()):
        content = nib.load(path).to_bytes() if path.suffix == ".gz" else path.read_bytes()
        assert not any(word in content.lower() for word in (b"meier", b"okafor", b"zx4711", b"zx0815"))


def test_a_structure_that_is_named_after_a_patient_is_refused(convert, source):
    slices = save_series(source / "a", 0, PatientName="Meier^Anna", PatientID="ZX4711")
    save_contours(source / "a/RS.dcm", slices[0], {"GTV_Meier": outline_box(BOXES["tumor"])})
    with pytest.raises(InputError, match="'GTV_Meier' is named after a patient"):
        convert(source)
    assert list(read_dataset_json(convert(source, rename={"gtv*": "GTV"}))["labels"]) == ["background", "GTV"]


def test_one_run_lists_every_problem_and_guesses_nothing(convert, source, raw_root):
    for n in range(5):
        save_scan(create_scan(n), source / f"s{n}/venous.nii.gz")
        save_labels(source / f"s{n}/liver.nii.gz", liver=1)
    save_scan(create_scan(9), source / "s1/arterial.nii.gz")
    (source / "s2/liver.nii.gz").write_bytes(b"corrupt")
    save_labels(source / "s3/old/liver.nii.gz", liver=1)
    save_labels(source / "s4/organs.nii.gz", liver=1, tumor=2)
    save_labels(source / "s7/liver.nii.gz", liver=1)
    with pytest.raises(InputError) as error:
        convert(source)
    errors = [line for line in str(error.value).splitlines() if line.startswith("ERROR")]
    expected = [
        "s1/liver.nii.gz can belong to 2",
        "s2/liver.nii.gz is truncated",
        "same structure",
        "several",
        "s7/liver",
    ]
    assert [sum(text in line for line in errors) for text in expected] == [1] * len(errors)
    assert not list(raw_root.glob("Dataset*"))
    assert "s7" in (raw_root / "conversions/005/cases.csv").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "case,patient,images,labels\ns0,A,x/0.nii,x/a.nii\ns1,B,x/1.nii,x/b.nii\n",
        "\ufeffDelivery 3;;;\r\n;;;\r\nLabel;Case ID;Image;Note\r\n"
        ' x\\a.nii ;s0;x\\0.nii;"a;b"\r\n;;;\r\nx/b.nii;s1;x/1.nii\r\n',
        "case\tCT\tmask_liver\tspleen mask\ns0\tx/0.nii\tx/l.nii\tx/s.nii\ns1\tx/1.nii\tx/l.nii\tx/s.nii",
        "case,image,mask\ns0,x/0.nii,liver=x/l.nii\ns1,x/1.nii,x/b.nii\ns0,x/0.nii,spleen=x/s.nii\n",
        "case,image,labels\ns0,x/0.nii,liver=x/l.nii;spleen=x/s.nii\ns1,x/1.nii,spleen = x/s.nii | liver=x/l.nii\n",
    ],
)
def test_case_lists_as_people_write_them(convert, source, text):
    for n in range(2):
        save_scan(create_scan(n), source / f"x/{n}.nii")
        save_labels(source / f"x/{'ab'[n]}.nii", liver=1, spleen=2)
    save_labels(source / "x/l.nii", liver=3, tumor=4)
    save_labels(source / "x/s.nii", spleen=1)
    (source / "list.csv").write_bytes(text.encode())
    assert_cases_equal_sources(convert(source / "list.csv", labels={"liver": 1, "spleen": 2}), ["s0", "s1"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("case,images\nMüller,a.nii".encode("cp1252"), "CSV UTF-8"),
        (b"patient,images\n1.23E+11,a.nii\n", "a spreadsheet rounded"),
        (b"a.nii,b.nii\n", "no header row"),
        (b"case,images,liver\na,a.nii,b.nii\n", "name it 'mask_liver'"),
        (b"case,images,labels\na,a.nii,b.nii,c.nii\n", "Line 2 has more cells"),
        (b"case,images,labels\na,a.nii,b.nii\n", r"(?s)a\.nii does not exist.*b\.nii does not exist"),
    ],
)
def test_an_invalid_case_list_is_refused(convert, source, content, message):
    (source / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        convert(source / "list.csv")


def test_patients_and_duplicate_images_stay_in_one_fold(convert, source):
    names = [f"patient{n // 2:02}_visit{n % 2}" for n in range(12)]
    for seed, name in enumerate(names):
        save_scan(create_scan(seed), source / f"images/{name}.nii")
        save_labels(source / f"labels/{name}.nii", liver=1)
    save_scan(create_scan(0), source / "images/other.nii.gz", "SLP", np.float32)
    save_labels(source / "labels/other.nii", liver=1)
    result = convert(source, labels="liver")
    assert any("same image" in warning and "other" in warning and names[0] in warning for warning in result.warnings)
    assert [row["patient"] for row in read_case_list(result)][1:4] == ["patient_001", "patient_001", "patient_002"]
    folds = json.loads((result.directory / "splits_final.json").read_text())
    assert len(folds) == 5
    assert sorted(case for fold in folds for case in fold["val"]) == ["other", *names]
    for fold in folds:
        train, val = ({case.replace("other", names[0])[:9] for case in fold[key]} for key in ("train", "val"))
        assert train.isdisjoint(val)
