"""The trainer of every network in the catalog: nnU-Net's hooks, which a subclass may override."""

import math
import signal
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from wmcg_nnunet.config import networks
from wmcg_nnunet.config.catalog import VARIANTS
from wmcg_nnunet.config.plans import has_linear_export
from wmcg_nnunet.config.readers import select_prediction_reader
from wmcg_nnunet.errors import InputError, format_suggestion
from wmcg_nnunet.files import write_json
from wmcg_nnunet.integration import pretrained_weights
from wmcg_nnunet.network_architectures.equivariance import compute_network_error
from wmcg_nnunet.ops import dispatch
from wmcg_nnunet.ops.precision import autocast
from wmcg_nnunet.results import checkpoints, leakage
from wmcg_nnunet.results.checkpoints import Checkpoint
from wmcg_nnunet.results.checksums import CorruptCheckpointError
from wmcg_nnunet.trainers import (
    checkpoint_state,
    data,
    loop,
    optimizers,
    patch_growth,
    pretrained,
    stepping,
    validation,
)
from wmcg_nnunet.trainers.base import BaseTrainer
from wmcg_nnunet.trainers.loss import DiceCrossEntropy, MarginalLoss, compute_head_weights
from wmcg_nnunet.trainers.partial_labels import PartialSupervision
from wmcg_nnunet.trainers.rotations import Rotations
from wmcg_nnunet.trainers.training_log import redirect_notices
from wmcg_nnunet.trainers.training_statistics import measure_training_cases

# The attributes that the upstream `initialize` reports to the loggers.
HYPERPARAMETERS = (
    "initial_lr",
    "weight_decay",
    "oversample_foreground_percent",
    "probabilistic_oversampling",
    "num_iterations_per_epoch",
    "num_val_iterations_per_epoch",
    "num_epochs",
    "enable_deep_supervision",
)


class WMCGTrainer(BaseTrainer):
    """The base class of this package's trainers.

    Attributes:
        supports_undrawn_labels: A subclass that overrides `_build_loss`, `train_step` or `validation_step` refuses
            partly labeled cases, unless it sets this itself.
    """

    supports_undrawn_labels: ClassVar[bool] = True

    # The network

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configuration = configuration_manager.configuration
        settings = cls.resolve_settings(plans_manager.plans, configuration)
        network = networks.make_network(
            cls.variant, settings, configuration, num_input_channels, num_output_channels, enable_deep_supervision
        )
        network.register_forward_hook(networks.check_upstream_prediction)
        return network

    def initialize(self) -> None:
        if self.was_initialized:
            raise RuntimeError("The trainer is already initialized.")
        redirect_notices(Path(self.log_file) if self.rank == 0 else None)
        dispatch.select_backend(self.device, self.dtype)  # stops here if Triton cannot start
        self._set_batch_size_and_oversample()
        self.num_input_channels = determine_num_input_channels(
            self.plans_manager, self.configuration_manager, self.dataset_json
        )
        training_cases, validation_cases = self.do_split()
        self.print_to_log_file(
            f"This split has {len(training_cases)} training and {len(validation_cases)} validation cases."
        )
        self.training_history = leakage.TrainingHistory(self.dataset_directory, training_cases, validation_cases)
        if self.undrawn_labels:
            self._partial_supervision = PartialSupervision(
                self.undrawn_labels, training_cases, validation_cases, self.label_manager, self.device
            )
            self.print_to_log_file(self._partial_supervision.description)
        if self.settings.log_equivariance:
            self._equivariance_probe = data.load_central_input(self, validation_cases[0]).to(self.device)

        self.build_model()
        self.was_initialized = True
        hyperparameters = {key: getattr(self, key) for key in HYPERPARAMETERS}
        self.logger.update_config({"hparas": hyperparameters | {"batch_size": self.configuration_manager.batch_size}})

    def build_model(self) -> None:
        """Create the network, the optimizer and the loss."""
        self.seed_generators(rank=0)
        self.network = self.build_network_architecture(
            self.plans_manager,
            self.configuration_manager,
            self.num_input_channels,
            self.label_manager.num_segmentation_heads,
            self.enable_deep_supervision,
        )
        if self.variant.source and not self.results_fold.list_checkpoints():
            pretrained.load_source(self, self.variant.source)
        # A graph of the planned size that does not fit in memory then fails at once, not in the last stage.
        self.training_patch_size = self.planned_patch_size
        self._move_and_accelerate()
        pretrained_weights.register_loader(self.network, self.load_pretrained)
        self.optimizer, self.lr_scheduler = self.configure_optimizers()
        self.average.steps = self.settings.average_share * self.num_epochs * self.num_iterations_per_epoch
        self.loss = self._build_loss()

    def load_pretrained(self, path: Path) -> None:
        """Load another model's weights, and its heads if the labels match. A fold with a checkpoint resumes instead."""
        if not self.results_fold.list_checkpoints():
            pretrained.initialize_weights(self, path, checkpoints.read_checkpoint(path), retrain=False)

    def _move_and_accelerate(self) -> None:
        self.network.to(self.device)
        if self.is_ddp and self.device.type == "cuda":
            self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        shape = self.batch_size, self.num_input_channels, *self.training_patch_size
        self.network, self._execution_mode = stepping.accelerate_network(
            self.network, shape, self.dtype, self._do_i_compile(), self.settings.cuda_graphs
        )
        if self.is_ddp:
            devices = [self.device] if self.device.type == "cuda" else None
            self.network = nn.parallel.DistributedDataParallel(self.network, devices, gradient_as_bucket_view=True)
            # Wrapping has just made the bases equal on all ranks, and they never change.
            self.network.broadcast_buffers = False

    def _do_i_compile(self) -> bool:
        return stepping.should_compile(self.unwrap_network(), self.device) and super()._do_i_compile()

    def plot_network_architecture(self) -> None:
        """Do nothing. The upstream method needs a package that no longer works."""

    # Patch growth

    def create_patch_schedule(self) -> patch_growth.PatchSchedule:
        spacing = self.configuration_manager.spacing
        return patch_growth.create_schedule(
            self.unwrap_network(), self.planned_patch_size, spacing, self.num_epochs, self.settings.patch_growth
        )

    def update_patch_size(self) -> None:
        """Prepare the network and the data loaders for the current epoch's patch size, if it is a new one."""
        patch_size = self.patch_schedule.get_patch_size(self.current_epoch)
        if patch_size == self.training_patch_size:
            return
        self.training_patch_size = patch_size
        self.print_to_log_file(f"The patch size is now {patch_size}, of the planned {self.planned_patch_size}")
        # A graph capture fails if another thread uses CUDA, or if DDP holds the gradients' accumulators.
        data.stop_workers(self.dataloader_train, self.dataloader_val)
        self.checkpoint_manager.wait()
        self.network = self.unwrap_network()
        stepping.release_acceleration(self.network, was_compiled=self._execution_mode == "torch.compile")
        self._move_and_accelerate()
        if self.dataloader_train is not None:
            with loop.stop_on_worker_failure(self), data.override_patch_size(self, patch_size):
                self.dataloader_train, self.dataloader_val = self.get_dataloaders()

    def on_epoch_end(self) -> None:
        if self.patch_schedule.is_last_stage(self.current_epoch):
            super().on_epoch_end()
            return
        # The pseudo Dice of smaller patches does not compete for the best checkpoint.
        self._best_ema = math.inf
        super().on_epoch_end()
        self._best_ema = None

    # The step

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        optimizer = optimizers.make_optimizer(
            self.network, self.num_input_channels, self.settings, self.initial_lr, self.weight_decay, self.dtype
        )
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        """Return the scales of the network's heads, which do not follow the plans' strides."""
        if not self.enable_deep_supervision:
            return None
        return [[1 / stride for stride in head] for head in self.unwrap_network().head_strides]

    def _build_loss(self) -> nn.Module:
        weights = compute_head_weights(len(self._get_deep_supervision_scales() or [1]))
        labels = self.label_manager
        batch_dice = self.configuration_manager.batch_dice
        loss_class = MarginalLoss if self.undrawn_labels else DiceCrossEntropy
        loss = loss_class(weights, batch_dice, labels.has_regions, labels.ignore_label, self.is_ddp)
        return loss.to(self.device)

    def train_step(self, batch: dict) -> dict[str, Tensor]:
        """Run one step. The returned loss stays on the device, so the host does not wait for it."""
        image, target = tree_map(lambda part: part.to(self.device, non_blocking=True), (batch["data"], batch["target"]))
        step = self.current_epoch * self.num_iterations_per_epoch + len(self.epoch_losses)
        warmup_steps = self.settings.warmup_share * self.num_epochs * self.num_iterations_per_epoch
        criterion = self._partial_supervision.bind_loss(self.loss, batch) if self._partial_supervision else self.loss
        with optimizers.apply_warmup(self.optimizer, step, warmup_steps):
            loss, is_skipped = stepping.run_train_step(
                self.network, criterion, self.optimizer, self.grad_scaler, self.dtype, image, target
            )
        self.divergence.record_step(is_skipped)
        self.average.update(self.network)
        return {"loss": loss}

    def validation_step(self, batch: dict) -> dict:
        # The upstream autocast context inherits its dtype from the enclosing one.
        with autocast(self.device, self.dtype):
            if self._partial_supervision:
                return self._partial_supervision.run_validation_step(self.network, self.loss, batch)
            return super().validation_step(batch)

    # The data

    def do_split(self) -> tuple[list[str], list[str]]:
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        return data.split_cases(self)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        # nnU-Net chooses the rotations by the patch's aspect ratio, and all stages must have the same ones.
        with data.override_patch_size(self, self.planned_patch_size):
            rotation, in_plane, *_ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        rotation, oversized_patch = data.configure_rotations(self, rotation, in_plane, self._has_custom_transforms())
        # nnU-Net's predictor fails on an empty tuple.
        self.inference_allowed_mirroring_axes = tuple(sorted(set(self.settings.mirror_axes))) or None
        return rotation, in_plane, oversized_patch, self.inference_allowed_mirroring_axes

    @staticmethod
    def get_training_transforms(
        patch_size: Sequence[int], rotation_for_DA: Rotations | tuple[float, float], *args: Any, **kwargs: Any
    ) -> ComposeTransforms:
        return data.create_training_transforms(patch_size, rotation_for_DA, *args, **kwargs)

    @staticmethod
    def get_validation_transforms(*args: Any, **kwargs: Any) -> ComposeTransforms:
        return data.replace_head_targets(nnUNetTrainer.get_validation_transforms(*args, **kwargs))

    def _has_custom_transforms(self) -> bool:
        return type(self).get_training_transforms is not WMCGTrainer.get_training_transforms

    def get_dataloaders(self) -> tuple[Iterator[dict], Iterator[dict]]:
        if data.should_augment_on_device(self, self._has_custom_transforms()):
            return data.create_device_loaders(self)
        return super().get_dataloaders()

    # The training loop

    def run_training(self) -> None:
        loop.run_training(self)

    def exit_training(self, *args: Any, **kwargs: Any) -> None:
        """Replace nnU-Net's handler for SIGUSR1, which would stop only at the end of the epoch."""
        self.stop_request.handle_signal(signal.SIGUSR1)

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        self.resume()
        self.seed_generators(self.rank)
        # A summary from an earlier model in this directory would be mistaken for this run's.
        self.results_fold.summary.unlink(missing_ok=True)
        if self.rank == 0 and not self.training_statistics:
            cases = self.do_split()[0]
            orientation = self.training_orientation
            self.training_statistics = measure_training_cases(self, cases, self.undrawn_labels, orientation)
        self.patch_schedule = self.create_patch_schedule()
        self.update_patch_size()
        with data.override_patch_size(self, self.training_patch_size):
            super().on_train_start()
        if self.is_ddp:
            dist.barrier()  # every rank writes plans.json
        if self.rank == 0:
            plans = self.plans_manager.plans
            suffix = self.dataset_json["file_ending"]
            reader = select_prediction_reader(plans["image_reader_writer"], self.training_orientation, suffix)
            write_json(self.results_fold.model_directory / "plans.json", plans | {"image_reader_writer": reader})
        if self.settings.patch_growth and len(self.patch_schedule.list_stages()) == 1:
            self.print_to_log_file("patch_growth has no effect: the network, patch or num_epochs allows one stage only")
        backend, reason = dispatch.select_backend(self.device, self.dtype)
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device
        ranks = f", {dist.get_world_size()} ranks" if self.is_ddp else ""
        self.print_to_log_file(
            f"Training on {name}{ranks} in {self.dtype}, {self._execution_mode}. Backend: {backend} ({reason})"
        )

    def on_epoch_start(self) -> None:
        super().on_epoch_start()
        if self._equivariance_probe is not None:
            for key, value in compute_network_error(self.unwrap_network().eval(), self._equivariance_probe).items():
                self.logger.local_logger.my_fantastic_logging.setdefault(f"mge_{key}", [])
                self.logger.log(f"mge_{key}", value, self.current_epoch)

    def on_train_end(self) -> None:
        self.average.apply_to(self.network)
        super().on_train_end()
        files = "-i INPUT_FOLDER -o OUTPUT_FOLDER"
        template = f"nnUNetv2_predict {files}" + " -d {dataset} -c {configuration} -f {fold} -p {plans}"
        device = "" if self.device.type == "cuda" else f" -device {self.device.type}"
        stage = " -prev_stage_predictions LOWRES_OUTPUT_FOLDER" if self.is_cascaded else ""
        self.print_to_log_file(f"Predict with: {self.format_command(template, type(self).__name__)}{device}{stage}")

    # The final validation

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        cases = self.do_split()[1]
        validation.prepare_validation(self, cases)
        configuration = self.configuration_manager
        if configuration.next_stage_names or not has_linear_export(configuration.configuration):
            # Only the upstream method writes the input of a cascade's next stage, or resamples with a custom function.
            super().perform_actual_validation(save_probabilities)
            if self.undrawn_labels and self.rank == 0:
                validation.restrict_summary(self.results_fold, self.undrawn_labels, self.dataset_json["file_ending"])
        else:
            validation.run_validation(self, cases, save_probabilities)

    # Checkpoints

    def state_dict(self, epoch_count: int) -> Checkpoint:
        return checkpoint_state.collect_state(self, epoch_count)

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        if not self.was_initialized:
            self.initialize()
        checkpoint_state.restore_state(self, checkpoint)

    def resume(self) -> None:
        if checkpoint := self.checkpoint_manager.load_latest():
            self.load_state_dict(checkpoint)
        if path := self.checkpoint_manager.loaded_path:
            position = f"epoch {self.current_epoch}, step {len(self.epoch_losses)}"
            self.print_to_log_file(f"Resuming from {path.name} at {position}")

    def load_checkpoint(self, checkpoint: Checkpoint | str) -> None:
        if isinstance(checkpoint, dict):
            self.load_state_dict(checkpoint)
            return
        path = Path(checkpoint)
        try:
            self.load_state_dict(self.checkpoint_manager.load(path))
        except CorruptCheckpointError:
            # With --c, nnU-Net names a file without verifying it. `resume` then finds an intact one, or fails.
            if (
                not self.continue_requested
                or self.results_fold.is_trained()
                or path.parent != self.results_fold.directory
            ):
                raise

    def save_checkpoint(self, filename: str) -> None:
        """nnU-Net calls this at the end of an epoch. Only the latest and the best are written in the background."""
        path = Path(filename)
        if path.parent != self.results_fold.directory or path.stem not in ("checkpoint_latest", "checkpoint_best"):
            self._save_async(path, self.current_epoch + 1)
            self.checkpoint_manager.wait()
        elif not self.divergence.consecutive_skip_count:
            self._save_async(path, self.current_epoch + 1)

    def save_progress(self) -> None:
        """Save the latest checkpoint within an epoch."""
        self.divergence.check()
        # Weights that have just given a NaN must not replace a good checkpoint.
        if not self.divergence.consecutive_skip_count:
            self._save_async(self.results_fold.find_checkpoint("latest"), self.current_epoch)

    def _save_async(self, path: Path, epoch_count: int) -> None:
        if self.rank == 0 and not self.disable_checkpointing:
            self.checkpoint_manager.save_async(path, self.state_dict(epoch_count))
        else:
            self.checkpoint_manager.restart_timer()


@cache
def create_trainer_class(name: str) -> type[WMCGTrainer]:
    members = {"variant": VARIANTS[name], "__doc__": VARIANTS[name].description, "__module__": __package__}
    return type(name, (WMCGTrainer,), members)


def find_trainer(name: str) -> type[WMCGTrainer]:
    """Return a trainer of the catalog, with or without the import hook, or a subclass in nnUNet_extTrainer."""
    if name in VARIANTS:
        return create_trainer_class(name)
    try:
        trainer = recursive_find_trainer_class_by_name(name)
    except RuntimeError:
        raise InputError(f"There is no trainer {name!r}. {format_suggestion(name, VARIANTS)}") from None
    if not issubclass(trainer, WMCGTrainer):
        raise InputError(f"{name} is not one of this package's trainers (`wmcg trainers`). Run it with nnUNetv2_train.")
    return trainer
