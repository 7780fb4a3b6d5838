"""The package's top level, whose exports are listed in a stub file and imported on first use."""

import subprocess
import sys
from pathlib import Path

import pytest

import wmcg_nnunet


def test_a_star_import_provides_every_export():
    namespace = {}
    exec("from wmcg_nnunet import *", namespace)
    assert {"WMCGConv3d", "Predictor"} < set(wmcg_nnunet.__all__)
    assert dir(wmcg_nnunet) == wmcg_nnunet.__all__
    assert [namespace[name].__name__ for name in wmcg_nnunet.__all__] == wmcg_nnunet.__all__


def test_an_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="WMCGConv4d"):
        _ = wmcg_nnunet.WMCGConv4d


def test_installing_the_import_hook_imports_no_other_package():
    code = (
        "import sys\n"
        "before = set(sys.modules)\n"
        "from wmcg_nnunet.integration.import_hook import install\n"
        "install()\n"
        "print(*sorted(sys.modules.keys() - before))\n"
    )
    # -S skips the .pth file, which would import these modules first.
    output = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=Path(wmcg_nnunet.__file__).parents[1])
    assert output.decode().split() == ["wmcg_nnunet", "wmcg_nnunet.integration", "wmcg_nnunet.integration.import_hook"]
