"""Construction of any supported network from a `NetworkRequest`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NotRequired, TypedDict

from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.layers.basis import BasisPool
from wmcg_nnunet.layers.reparameterized import RepConv3d
from wmcg_nnunet.layers.steerable import SE3Conv3d
from wmcg_nnunet.layers.wmcg import WMCGConv3d
from wmcg_nnunet.network_architectures.bispectral_unet import BispectralUNet
from wmcg_nnunet.network_architectures.compared.mixers import LargeKernelAttention, PairedAttention
from wmcg_nnunet.network_architectures.compared.unetr import UNETR
from wmcg_nnunet.network_architectures.compared.unetr_pp import MixerFactory, MixerUNet
from wmcg_nnunet.network_architectures.compared.uxnet import UXNet, create_rep_block
from wmcg_nnunet.network_architectures.conventions import ConvFactory, SegmentationNetwork
from wmcg_nnunet.network_architectures.mednext import create_mednext

LAYERS: dict[str, ConvFactory] = {"se3": SE3Conv3d, "rep": RepConv3d}


class CommonArguments(TypedDict):
    """The constructor arguments that all networks take."""

    in_channels: int
    num_classes: int
    deep_supervision: bool
    base_channels: NotRequired[int]


@dataclass(frozen=True)
class NetworkRequest:
    """The description of a network. A builder reads only the fields that apply, so one request serves all networks."""

    in_channels: int
    num_classes: int
    patch_size: Sequence[int]
    deep_supervision: bool = False
    extra_heads: bool = True  # whether training has deep supervision; prediction needs the same state dict
    base_channels: int | None = None
    size: str = "S"
    kernel_size: int = 5
    blocks: int | Sequence[int] | None = None
    activation_checkpointing: bool = False
    # `layer` and `num_bases` replace the convolutions that the WMCG paper replaces in each network.
    layer: Literal["se3", "rep"] | None = None
    num_bases: int | None = None
    seed: int = 0
    options: BasisOptions = field(default_factory=BasisOptions)

    def get_common_arguments(self) -> CommonArguments:
        arguments = CommonArguments(
            in_channels=self.in_channels, num_classes=self.num_classes, deep_supervision=self.deep_supervision
        )
        if self.base_channels is not None:
            arguments["base_channels"] = self.base_channels
        return arguments

    def get_conv_factory(self) -> ConvFactory | None:
        """Return the factory of the replacement convolution, or None for the network's default."""
        if self.num_bases is not None:
            return partial(WMCGConv3d, num_bases=self.num_bases, seed=self.seed, options=self.options, pool=BasisPool())
        return LAYERS[self.layer] if self.layer else None


def _build_mednext(request: NetworkRequest) -> SegmentationNetwork:
    return create_mednext(
        request.size,
        kernel_size=request.kernel_size,
        num_bases=request.num_bases,
        seed=request.seed,
        options=request.options,
        blocks=request.blocks,
        activation_checkpointing=request.activation_checkpointing,
        block_conv=request.get_conv_factory() if request.layer else None,
        **request.get_common_arguments(),
    )


def _build_mixer_unet(request: NetworkRequest, mixer: MixerFactory) -> SegmentationNetwork:
    return MixerUNet(
        mixer, patch_size=request.patch_size, extra_heads=request.extra_heads, **request.get_common_arguments()
    )


BUILDERS: dict[str, Callable[[NetworkRequest], SegmentationNetwork]] = {
    "mednext": _build_mednext,
    "uxnet": lambda request: UXNet(conv=request.get_conv_factory(), **request.get_common_arguments()),
    "repuxnet": lambda request: UXNet(
        block=create_rep_block, conv=request.get_conv_factory(), **request.get_common_arguments()
    ),
    "unetrpp": lambda request: _build_mixer_unet(request, PairedAttention),
    "dlka": lambda request: _build_mixer_unet(request, partial(LargeKernelAttention, conv=request.get_conv_factory())),
    "unetr": lambda request: UNETR(patch_size=request.patch_size, **request.get_common_arguments()),
    "bispectral": lambda request: BispectralUNet(**request.get_common_arguments()),
}
