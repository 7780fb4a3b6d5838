"""Helpers for the tests of partly labeled cases."""

import json

import nibabel as nib
import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as upstream

from wmcg_nnunet.trainers import trainer
from wmcg_nnunet.trainers.loss import MarginalLoss


def compute_rank_gradients(directory, rank):
    """Save the marginal loss's gradients for this rank's sample of each batch in problems.pt."""
    dist.init_process_group("gloo", store=dist.FileStore(str(directory / "store"), 2), rank=rank, world_size=2)
    weights, drawn, problems = torch.load(directory / "problems.pt")
    results = []
    for (batch_dice, regions), logits, targets in problems:
        inputs = [x[[rank]].requires_grad_() for x in logits]
        loss = MarginalLoss(weights, batch_dice, regions, None, ddp=True)
        results.append(torch.autograd.grad(loss(inputs, [x[[rank]] for x in targets], drawn[[rank]]), inputs))
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


def use_upstream_validation_without_hook():
    """Take the branch of a cascade's first stage, with nnU-Net's own scoring."""
    trainer.has_linear_export = lambda _: False
    upstream.compute_metrics_on_folder = upstream.compute_metrics_on_folder.__wrapped__


def erase_labels(path, label_ids):
    image = nib.load(path)
    voxels = np.asarray(image.dataobj)
    nib.save(nib.Nifti1Image(voxels * ~np.isin(voxels, label_ids), image.affine, image.header), path)


def set_record(directory, record):
    path = directory / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"undrawn_labels": record}))
