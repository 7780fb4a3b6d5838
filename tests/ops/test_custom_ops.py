import subprocess
import sys

import pytest


@pytest.mark.integration
def test_inference_skips_the_dynamo_import_and_equals_the_dispatched_ops():
    program = """
import sys
import torch
from wmcg_nnunet.layers.optimized import OptimizedConv3d, OptimizedConvTranspose3d
from wmcg_nnunet.network_architectures.mednext import create_mednext
network = torch.nn.Sequential(
    create_mednext(num_classes=8, num_bases=None, base_channels=8, blocks=1),
    OptimizedConv3d(8, 8, 5, 2, 2, groups=8),
    OptimizedConvTranspose3d(8, 8, 5, 2, 2, groups=8),
)
x = torch.randn(1, 1, 16, 16, 48, generator=torch.Generator().manual_seed(0))
with torch.inference_mode():
    actual = network(x)
assert "torch._dynamo" not in sys.modules
expected = network(x)
assert expected.requires_grad
assert torch.equal(actual, expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
