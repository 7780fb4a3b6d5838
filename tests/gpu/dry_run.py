"""Runs the trainer's and the predictor's CUDA branches at the paper's size, on a fake GPU.

    python tests/gpu/dry_run.py TRAINER CONFIGURATION OUTPUT.json

nnU-Net's directories must hold dataset 1. The output has the counts, and the Triton launches for compile_kernels.py.
"""

import json
import os
import sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)

import torch
from fake_cuda import CUDA, install_fake_cuda
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from wmcg_nnunet.inference.sliding_window import SlidingWindow
from wmcg_nnunet.launch.fold import make_trainer
from wmcg_nnunet.layers.conversion import materialize_kernels
from wmcg_nnunet.ops import dispatch
from wmcg_nnunet.results.locations import Experiment, find_plans_file
from wmcg_nnunet.trainers.checkpoint_manager import copy_to_host


def make_host_batch(trainer):
    patch = trainer.configuration_manager.patch_size
    size = trainer.batch_size
    scales = trainer._get_deep_supervision_scales()
    shapes = [[round(n * scale) for n, scale in zip(patch, head, strict=True)] for head in scales]
    return {"data": torch.zeros(size, 1, *patch), "target": [torch.zeros(size, 1, *s).short() for s in shapes]}


def run_dry_run(gpu, name, configuration):
    counts = {}
    with gpu.count_operations() as counts["start"]:
        trainer = make_trainer(Experiment(find_plans_file("1", None), configuration, name), 0, CUDA)
        trainer.initialize()
        batch = make_host_batch(trainer)
        trainer.train_step(batch)
    calls = dispatch.call_counts.copy()
    with gpu.count_operations() as counts["step"]:
        trainer.train_step(batch)
    counts["calls"] = dict(dispatch.call_counts - calls)
    counts["execution"] = trainer._execution_mode
    with gpu.count_operations() as counts["passes"]:
        targets = [target.to(CUDA, non_blocking=True) for target in batch["target"]]
        loss = trainer.loss(trainer.network(batch["data"].to(CUDA, non_blocking=True)), targets)
        torch.autograd.grad(loss, list(trainer.network.parameters()))
    with gpu.count_operations() as counts["save"]:
        trainer.checkpoint_manager.save_async = lambda _, checkpoint: copy_to_host(checkpoint, {})
        trainer._save_async(trainer.results_fold.find_checkpoint("latest"), 0)

    trainer.on_validation_epoch_start()
    with torch.no_grad():
        trainer.validation_step(batch)
        with gpu.count_operations() as counts["validation"]:
            trainer.validation_step(batch)

    trainer.set_deep_supervision_enabled(False)
    patch = trainer.configuration_manager.patch_size
    class_count = trainer.label_manager.num_segmentation_heads
    scan = torch.zeros(1, patch[0], patch[1], patch[2] + 16)
    predictor = nnUNetPredictor(device=CUDA, allow_tqdm=False, use_gaussian=False)
    managers = trainer.plans_manager, trainer.configuration_manager, None, trainer.dataset_json
    predictor.manual_initialization(trainer.network, *managers, name, None)
    # nnU-Net's own loop copies in a thread, where the fake mode is not active.
    with (
        torch.inference_mode(),
        torch.autocast("cuda", torch.float16),
        gpu.count_operations() as counts["upstream prediction"],
    ):
        predictor._internal_maybe_mirror_and_predict(scan[None, ..., : patch[2]].to(CUDA))
    network = materialize_kernels(trainer.network)
    # A predicting process has no optimizer state, and `del` alone does not release it here.
    trainer.optimizer.state.clear()
    del trainer, predictor, managers, loss
    for _ in range(2):
        with torch.inference_mode(), gpu.count_operations() as counts["prediction"]:
            list(SlidingWindow(network, class_count, patch, [2], CUDA).iterate_logits(scan))
    return counts


if __name__ == "__main__":
    with install_fake_cuda() as gpu:
        counts = run_dry_run(gpu, *sys.argv[1:3])
    Path(sys.argv[3]).write_text(json.dumps({"counts": counts, "kernels": list(gpu.kernels.values())}))
    print(*counts.items(), sep="\n")
