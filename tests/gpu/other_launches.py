"""Records the launches of 7x7x7 kernels and of the other losses: python tests/gpu/other_launches.py OUTPUT.json"""

import json
import os
import sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)

import torch
from fake_cuda import CUDA, install_fake_cuda

from wmcg_nnunet.ops.block.spatial import apply_spatial_conv
from wmcg_nnunet.ops.dispatch import use_backend
from wmcg_nnunet.ops.overlap import compute_overlap_sums
from wmcg_nnunet.trainers.loss import MarginalLoss

with install_fake_cuda() as gpu, use_backend("triton"):
    x = torch.zeros(2, 4, 16, 16, 64, device=CUDA, dtype=torch.float16, requires_grad=True)
    for form in ("same", "down", "up"):
        y, _, shortcut = apply_spatial_conv(x, torch.zeros(4, 1, 7, 7, 7, device=CUDA, requires_grad=True), None, form)
        (y.sum() + shortcut.sum()).backward()
    compute_overlap_sums(x, torch.zeros_like(x, dtype=torch.bool), regions=True).sum().backward()
    drawn = torch.zeros(2, 4, device=CUDA, dtype=torch.bool)
    loss = MarginalLoss([1], True, False, None).to(CUDA)
    with gpu.count_operations() as counts:
        loss(x, torch.zeros_like(x[:, :1], dtype=torch.int16), drawn).backward()
    assert not counts["synchronizations"], counts
Path(sys.argv[1]).write_text(json.dumps({"kernels": list(gpu.kernels.values())}))
