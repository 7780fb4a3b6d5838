"""Fault injections for training, to pass as `Command(prepare=...)`."""

import ctypes
import itertools
import os
import random
import resource
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from wmcg_nnunet.integration import import_hook
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.trainers.trainer import WMCGTrainer


def register_step_hook(hook):
    """Call `hook(step_number, batch)` before each training step. The first step has the number 1."""
    original_train_step = WMCGTrainer.train_step
    step_numbers = itertools.count(1)

    def train_step(trainer, batch):
        hook(next(step_numbers), batch)
        return original_train_step(trainer, batch)

    WMCGTrainer.train_step = train_step


def send_signal_at_step(number, step, to_process_group=False):
    send = os.killpg if to_process_group else os.kill
    register_step_hook(lambda count, _: count == step and send(os.getpid(), number))


def signal_after_native_handler(number):
    """Step 1 makes the process ignore the signal without Python's knowledge, and step 3 sends it."""
    register_step_hook(lambda count, _: count == 1 and ctypes.CDLL(None).signal(number, int(signal.SIG_IGN)))
    send_signal_at_step(number, 3)


def inject_nan(steps):
    register_step_hook(lambda count, batch: count in steps and batch["data"].fill_(float("nan")))


def fill_disk_at_step(step):
    """No file may grow past 100 kB from then on: the logs fit, a checkpoint does not."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    register_step_hook(lambda count, _: count == step and resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)))


def kill_while_saving(step):
    def write_half_and_die(path, checkpoint):
        path.write_bytes(b"PK half a checkpoint")
        os.kill(os.getpid(), signal.SIGKILL)

    def replace_writers(count, batch):
        if count == step:
            checkpoints._save_pickle = checkpoints._save_safetensors = write_half_and_die

    register_step_hook(replace_writers)


def shorten_upstream_training():
    """Train for 15 steps, with Adam, because the upstream SGD learns no label in so few steps."""
    import torch
    from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    run_training = nnUNetTrainer.run_training

    def run_short_training(self):
        # The upstream trainer seeds nothing, and some draws learn no label in 15 steps.
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(0)
        self.num_epochs = 1
        self.num_iterations_per_epoch = 15
        self.num_val_iterations_per_epoch = 1
        run_training(self)

    def configure_adam(self):
        optimizer = torch.optim.Adam(self.network.parameters(), 1e-2)
        return optimizer, PolyLRScheduler(optimizer, 1e-2, 1)

    nnUNetTrainer.run_training = run_short_training
    nnUNetTrainer.configure_optimizers = configure_adam
    _sum_logits_in_fp32()


def _sum_logits_in_fp32():
    """nnU-Net sums logits in fp16, which flips near ties, and one voxel is a large part of a phantom's kidney."""
    import torch
    from nnunetv2.inference import predict_from_raw_data

    predict_from_raw_data.torch = SimpleNamespace(**vars(torch) | {"half": torch.float32})


def use_upstream_validation():
    del WMCGTrainer.perform_actual_validation
    _sum_logits_in_fp32()


def remove_import_hook():
    """Simulate an installation that ignores .pth files."""
    from nnunetv2.utilities import find_class_by_name

    hooked = find_class_by_name.recursive_find_python_class
    sys.meta_path.remove(import_hook.PatchingFinder)
    for module in list(sys.modules.values()):
        if vars(module).get("recursive_find_python_class") is hooked:
            module.recursive_find_python_class = hooked.__wrapped__


class Payload:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)
