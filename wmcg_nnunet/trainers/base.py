"""The attributes of a trainer, on which its training loop, checkpoints, data loaders and validation work."""

import random
import shlex
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from wmcg_nnunet.config import networks
from wmcg_nnunet.config.catalog import Variant
from wmcg_nnunet.config.plans import get_3d_configuration
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.config.undrawn_labels import replace_with_checksum
from wmcg_nnunet.datasets.checks.problems import MAX_LISTED_CASES
from wmcg_nnunet.integration import compatibility
from wmcg_nnunet.ops.precision import DTYPES
from wmcg_nnunet.results import leakage
from wmcg_nnunet.results.folds import ALL, Fold
from wmcg_nnunet.trainers import optimizers, patch_growth, preflight, stepping
from wmcg_nnunet.trainers.checkpoint_manager import CheckpointManager
from wmcg_nnunet.trainers.divergence import DivergenceMonitor
from wmcg_nnunet.trainers.interruption import StopRequest
from wmcg_nnunet.trainers.partial_labels import PartialSupervision

CUDA = torch.device("cuda")


class BaseTrainer(nnUNetTrainer):
    """Checks the request and holds the state. `WMCGTrainer` adds nnU-Net's hooks.

    Attributes:
        variant: The catalog entry that defines the network. Every subclass sets it.
        wmcg_defaults: A subclass's default settings. A configuration's `wmcg` block overrides them.
    """

    variant: ClassVar[Variant]
    wmcg_defaults: ClassVar[dict[str, Any]] = {}
    training_history: leakage.TrainingHistory  # `initialize` sets it
    # Attributes of nnU-Net's trainer
    network: Any
    was_initialized: bool
    my_init_kwargs: dict[str, Any]
    current_epoch: int
    dataloader_train: Any
    dataloader_val: Any
    _best_ema: float | None

    # nnU-Net fills `my_init_kwargs` by this signature, so the parameters must be those of its own `__init__`.
    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        settings = preflight.check_request(type(self), plans, configuration, fold, dataset_json)
        configuration_entries = get_3d_configuration(plans, configuration)
        preflight.check_launch(device, configuration_entries["batch_size"])
        dataset_check = preflight.check_dataset(plans, configuration, dataset_json)
        settings = preflight.resolve_training_precision(settings, device)
        self.settings = settings
        self.configured_num_bases = self.resolve_settings(plans, configuration_entries).num_bases
        self.continue_requested = plans.get("continue_training", False)
        self.training_orientation = dataset_check.orientation
        self.stop_request = StopRequest()
        self.undrawn_labels = preflight.parse_undrawn_labels(plans, dataset_json)
        dataset_json = replace_with_checksum(dataset_json, self.undrawn_labels)
        # Every run resumes if it can, and nnU-Net's loggers erase their history unless `continue_training` is set.
        plans = preflight.add_settings(plans, configuration, settings) | {"continue_training": True}
        with compatibility.correct_ddp_setup(self, device):
            super().__init__(plans, configuration, fold, dataset_json, device)
        compatibility.throttle_progress_plot(self)
        for problem in dataset_check.problems:
            self.print_to_log_file(f"WARNING: {problem.format(MAX_LISTED_CASES)}")

        self.num_epochs = settings.num_epochs
        self.initial_lr = settings.initial_lr
        if self.variant.source:
            self.num_epochs = settings.retrain_num_epochs or settings.num_epochs
            self.initial_lr = settings.retrain_initial_lr or settings.initial_lr
        self.num_iterations_per_epoch = settings.num_iterations_per_epoch
        self.num_val_iterations_per_epoch = settings.num_val_iterations_per_epoch
        self.weight_decay = settings.weight_decay
        self.enable_deep_supervision = settings.deep_supervision
        self.dtype = DTYPES[settings.precision]
        self.grad_scaler = stepping.make_scaler(self.device, self.dtype)

        self.rank = dist.get_rank() if self.is_ddp else 0
        self.results_fold = Fold(Path(self.output_folder_base), str(fold))
        self.dataset_directory = Path(self.preprocessed_dataset_folder_base)
        self.checkpoint_manager = CheckpointManager(
            self.results_fold, 60 * settings.checkpoint_minutes, self.device, self.print_to_log_file
        )
        self.divergence = DivergenceMonitor()
        self.average = optimizers.ModelEma(0)
        self.epoch_losses: list[Tensor | float] = []  # one per finished step of the current epoch
        self.training_patch_size = self.planned_patch_size
        self.patch_schedule = patch_growth.PatchSchedule([self.planned_patch_size])  # until `on_train_start`
        self.training_statistics: dict[str, Any] | None = None  # from a checkpoint, or else `on_train_start`
        # `initialize` sets these.
        self.started_from: str | None = None
        self._equivariance_probe: Tensor | None = None
        self._execution_mode = ""
        self._partial_supervision: PartialSupervision | None = None

    @classmethod
    def resolve_settings(cls, plans: dict[str, Any], configuration: dict[str, Any]) -> Settings:
        defaults: dict[str, Any] = {}
        for ancestor in reversed(cls.__mro__):
            defaults |= vars(ancestor).get("wmcg_defaults", {})
        return networks.resolve_settings(cls.variant, plans, configuration, defaults)

    @property
    def planned_patch_size(self) -> list[int]:
        return list(self.plans_manager.get_configuration(self.configuration_name).patch_size)

    def unwrap_network(self) -> Any:
        """Return the network without its DDP and torch.compile wrappers."""
        network = self.network
        if isinstance(network, nn.parallel.DistributedDataParallel):
            network = network.module
        return getattr(network, "_orig_mod", network)

    def seed_generators(self, rank: int) -> None:
        """Give each fold, rank and resumed run a separate random stream."""
        fold = 0 if self.fold == ALL else self.fold + 1
        position = [self.settings.seed, fold, rank, self.current_epoch, len(self.epoch_losses)]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)

    def format_command(self, template: str, trainer: str) -> str:
        plans = self.plans_manager
        values = {"dataset": plans.dataset_name, "configuration": self.configuration_name, "plans": plans.plans_name}
        quoted = {key: shlex.quote(value) for key, value in values.items()}
        return f"{template.format(fold=self.fold, **quoted)} -tr {trainer}"
