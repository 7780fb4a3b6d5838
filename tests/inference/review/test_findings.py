"""Each fault in a phantom's mask or scan gets its reason, and unchanged phantoms get none."""

import json

import numpy as np
import pytest
from scipy import ndimage

from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.inference.review.features import count_voxels, measure_features
from wmcg_nnunet.inference.review.findings import check_channels, check_structures
from wmcg_nnunet.inference.review.statistics import Distribution, TrainingStatistics
from wmcg_nnunet.trainers.training_statistics import get_right_direction

NAMES = ["liver", "spleen", "kidney"]
GROUPS = [[1], [2], [3]]
CHANNELS = ["T1", "T2"]
SPACING = [6.0] * 3
RIGHT = np.array([1.0, 0, 0])


def create_case(seed):
    image, labels = make_phantom(seed)
    first = np.asarray(image.dataobj).clip(-200, 300) / 100
    voxels = np.stack([first, np.where(first > -1.9, 2 - first, -2)])
    return voxels, np.asarray(labels.dataobj)


def measure_case(voxels, mask):
    return measure_features(voxels, SPACING, mask, count_voxels(mask, GROUPS) * 0.216, GROUPS)


def fit_statistics(cases):
    """Pass the statistics through JSON, as a checkpoint does."""
    record = json.loads(json.dumps(TrainingStatistics.fit(cases, RIGHT).to_record(), allow_nan=False))
    return TrainingStatistics.from_records([record, record])


@pytest.fixture(scope="module")
def statistics():
    return fit_statistics([measure_case(*create_case(seed)) for seed in range(20)])


def list_findings(statistics, voxels, mask):
    features = measure_case(voxels, mask)
    return [*check_channels(features, statistics, CHANNELS), *check_structures(features, statistics, NAMES, CHANNELS)]


def describe_findings(statistics, voxels, mask):
    findings = list_findings(statistics, voxels, mask)
    return "\n".join(
        f"{'scan' if item.structure is None else NAMES[item.structure]}: {item.reason}" for item in findings
    )


def test_unseen_phantoms_have_no_findings(statistics):
    assert [describe_findings(statistics, *create_case(seed)) for seed in range(100, 120)] == [""] * 20


def test_an_absent_structure_is_reported_unless_training_cases_lack_it_too(statistics):
    voxels, mask = create_case(100)
    mask[mask == 2] = 0
    assert describe_findings(statistics, voxels, mask) == "spleen: Absent, though 100% of the training cases have it."
    cases = [measure_case(*create_case(seed)) for seed in range(8)]
    assert not list_findings(fit_statistics([*cases, measure_case(voxels, mask)]), voxels, mask)


def test_a_structure_outside_a_short_scan_does_not_lower_the_score(statistics):
    voxels, mask = create_case(100)
    findings = [item for item in list_findings(statistics, voxels[:, 17:], mask[17:]) if item.structure == 1]
    assert [(item.factor, "smaller field of view" in item.reason) for item in findings] == [(1, True)]


def test_a_small_volume_is_reported_in_milliliters(statistics):
    voxels, mask = create_case(100)
    mask[(mask == 1) & ~ndimage.binary_erosion(mask == 1, iterations=3)] = 0
    expected = f"liver: The volume of {(mask == 1).sum() * 0.216:.3g} mL is outside"
    assert expected in describe_findings(statistics, voxels, mask)


def test_a_split_structure_is_reported(statistics):
    voxels, mask = create_case(100)
    plane = mask[:, :, round(ndimage.center_of_mass(mask == 1)[2])]
    plane[plane == 1] = 0
    assert describe_findings(statistics, voxels, mask) == "liver: It has 2 parts, and at most 1 in training."


def test_a_mirrored_scan_has_its_structures_on_the_wrong_side(statistics):
    voxels, mask = create_case(100)
    assert "liver: It lies to the left of spleen, and to its right in training." in describe_findings(
        statistics, voxels[:, ::-1], mask[::-1]
    )


def test_a_mask_on_other_tissue_is_reported_for_each_channel(statistics):
    voxels, mask = create_case(100)
    text = describe_findings(statistics, voxels, np.where(mask == 3, 0, mask) + 3 * np.roll(mask == 3, 12, 1))
    assert "kidney: It is darker in the channel T1" in text
    assert "kidney: It is brighter in the channel T2" in text


def test_swapped_and_noisy_channels_are_named(statistics):
    voxels, mask = create_case(100)
    assert "scan: The channels T1 and T2 look swapped." in describe_findings(statistics, voxels[::-1], mask)
    voxels[1] = np.random.default_rng(0).permutation(voxels[1].ravel()).reshape(mask.shape)
    text = describe_findings(statistics, voxels, mask)
    assert "scan: The channel T2 is noisier" in text
    assert "scan: The channel T1" not in text


def test_too_few_training_cases_give_no_findings():
    statistics = fit_statistics([measure_case(*create_case(seed)) for seed in range(4)])
    voxels, mask = create_case(100)
    assert not list_findings(statistics, voxels[::-1, ::-1], np.where(mask == 2, 0, mask)[::-1])


@pytest.mark.parametrize("case_count", [6, 30])
@pytest.mark.parametrize("test_count", [1, 20])
def test_one_percent_of_normally_distributed_cases_exceed_a_limit(case_count, test_count):
    samples = np.random.default_rng(0).normal(size=(case_count + 1, 8000, test_count))
    excess = Distribution.fit(samples[1:], 0, test_count).compute_excess(samples[0])
    assert (np.abs(excess).max(1) > 1).mean() == pytest.approx(0.01, abs=0.004)


@pytest.mark.parametrize(
    ("orientation", "transposition", "expected"),
    [
        ("RAS", [0, 1, 2], [0, 0, 1]),
        ("LPS", [2, 0, 1], [-1, 0, 0]),
        ("PLI", [1, 2, 0], [-1, 0, 0]),
        (None, [0, 1, 2], [0] * 3),
    ],
)
def test_the_patients_right_follows_the_orientation_and_the_transposition(orientation, transposition, expected):
    assert get_right_direction(orientation, transposition).tolist() == expected
