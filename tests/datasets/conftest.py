from functools import partial

import pytest


@pytest.fixture
def raw_root(tmp_path, monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path / "nnUNet_raw"


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "hand over"
    directory.mkdir()
    return directory


@pytest.fixture
def convert(raw_root, monkeypatch):
    """`convert_custom` in this process. It draws no overlays, which would take most of a test's time."""
    from wmcg_nnunet.datasets.custom import staging
    from wmcg_nnunet.datasets.custom.run import convert_custom

    monkeypatch.setattr(staging, "save_overlay", lambda path, *_: path.touch())
    monkeypatch.setattr("wmcg_nnunet.images.units.SAMPLE_COUNT", 2**12)  # the scans have fewer voxels
    return partial(convert_custom, dataset_id=5, channels="CT", jobs=1)
