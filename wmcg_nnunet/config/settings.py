"""The optional `wmcg` block of a plans configuration."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.errors import InputError, format_suggestion

BLOCK = "wmcg"
DEFAULT_ROTATION_SHARE = 0.2
Count = Annotated[int, Field(ge=1)]
PositiveValue = Annotated[float, Field(gt=0, le=10)]
Spacing = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=3, max_length=3)]


class Settings(BasisOptions):
    """The settings of a training run. docs/settings.md describes each field."""

    model_config = ConfigDict(strict=True)

    num_bases: int = Field(27, ge=1, le=343)
    voxel_size: Spacing | Literal["plans"] | None = None  # type: ignore[assignment]
    base_channels: int | None = Field(None, ge=1, le=512)
    blocks: Count | Annotated[list[Count], Field(min_length=9, max_length=9)] | None = None
    deep_supervision: bool = True
    seed: int = Field(0, ge=0, lt=2**32)

    num_epochs: Count = 1000
    num_iterations_per_epoch: Count = 250
    num_val_iterations_per_epoch: Count = 50
    num_training_cases: Count | None = None
    patch_growth: bool = False
    mirror_axes: list[Annotated[int, Field(ge=0, le=2)]] = [0, 1, 2]  # noqa: RUF012
    rotation_degrees: float | None = Field(None, ge=0, le=180)
    rotation_share: float = Field(DEFAULT_ROTATION_SHARE, ge=0, le=1)

    log_equivariance: bool = False

    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    initial_lr: PositiveValue = 1e-3
    warmup_share: float = Field(0, ge=0, le=1)
    average_share: float = Field(0, ge=0, le=0.25)
    muon_lr_ratio: float = Field(2.5, gt=0, le=100)
    weight_decay: float = Field(0.01, ge=0, le=1)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = False
    adam_eps: PositiveValue | None = None

    retrain_from: str | None = None
    retrain_num_bases: int = Field(125, ge=1, le=343)
    retrain_num_epochs: Count | None = None
    retrain_initial_lr: PositiveValue | None = None

    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    activation_checkpointing: bool = False
    augment_on: Literal["auto", "device", "workers"] = "auto"
    cuda_graphs: bool = True
    checkpoint_minutes: float = Field(2, ge=0)

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov requires a momentum above 0, got 0")

    @property
    def basis_options(self) -> BasisOptions:
        return BasisOptions(**self.model_dump(include=set(BasisOptions.model_fields)))


# These change the speed or the rounding but not the experiment, so a resumed run may alter them.
RUN_TIME_KEYS = {
    "precision",
    "activation_checkpointing",
    "augment_on",
    "cuda_graphs",
    "checkpoint_minutes",
    "retrain_from",
}
RETRAINING_KEYS = {"retrain_num_bases", "retrain_num_epochs", "retrain_initial_lr"}
BASIS_KEYS = {"num_bases", "retrain_num_bases", *BasisOptions.model_fields}


def parse_settings(block: object) -> Settings:
    """Validate a `wmcg` block. Raise an InputError that lists every invalid setting."""
    if not isinstance(block, dict):
        raise InputError(f'The {BLOCK} block must be an object such as {{"num_epochs": 100}}, got {block!r}.')
    try:
        return Settings(**block)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = str(problem["loc"][0]) if problem["loc"] else ""
            if problem["type"] == "extra_forbidden":
                problems.append(f"{key!r} is not a setting. {format_suggestion(key, Settings.model_fields)}")
            else:
                problems.append(f"{key} = {block[key]!r}: {problem['msg']}." if key else f"{problem['msg']}.")
        raise InputError("\n  ".join([f"The {BLOCK} settings are invalid:", *problems])) from None


def get_settings_block(plans: dict[str, Any], configuration: dict[str, Any]) -> Any:
    """Return the `wmcg` block of `configuration`. Reject settings outside it, which would be silently ignored."""
    misplaced = [key for key in plans if key.lower() == BLOCK]
    for key in configuration.keys() - {BLOCK}:
        if key in Settings.model_fields or get_close_matches(key.lower(), [BLOCK], cutoff=0.7):
            misplaced.append(key)
    if misplaced:
        raise InputError(
            f"The plans contain {misplaced[0]!r} where it has no effect. Settings belong in "
            f'"configurations": {{"3d_fullres": {{"{BLOCK}": {{...}}}}}}; `wmcg configure` writes them there.'
        )
    return configuration.get(BLOCK, {})
