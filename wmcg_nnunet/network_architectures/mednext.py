"""MedNeXt (Roy et al. 2023), with plain or WMCG depthwise convolutions."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.bases.sampling import require_memory
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.basis import BasisPool
from wmcg_nnunet.layers.optimized import OptimizedConv3d, OptimizedConvTranspose3d
from wmcg_nnunet.layers.wmcg import DEFAULT_NUM_BASES, WMCGConv3d, WMCGConvTranspose3d
from wmcg_nnunet.network_architectures.conventions import ConvFactory, Decoder, SegmentationNetwork
from wmcg_nnunet.network_architectures.mednext_blocks import Block, DownBlock, UpBlock
from wmcg_nnunet.network_architectures.mednext_weights import FIRST_HEAD, LEVELS, convert_state_dict

# Per size: the expansion ratio and the number of blocks in each of the nine stages.
SIZES = {
    "S": ((2,) * 9, (2,) * 9),
    "B": ((2, 3, 4, 4, 4, 4, 4, 3, 2), (2,) * 9),
    "M": ((2, 3, 4, 4, 4, 4, 4, 3, 2), (3, 4, 4, 4, 4, 4, 4, 4, 3)),
    "L": ((3, 4, 8, 8, 8, 8, 8, 4, 3), (3, 4, 8, 8, 8, 8, 8, 4, 3)),
}


class MedNeXt(SegmentationNetwork):
    """MedNeXt (Roy et al. 2023) with configurable depthwise convolutions. `create_mednext` builds the standard sizes.

    It takes any spatial size: the input is zero-padded to a multiple of 16, and the outputs are cropped.
    `load_state_dict` also accepts the state dicts of the original MedNeXt and of MONAI's. The module lists `stages`,
    `downs`, `decoder.ups` and `decoder.stages` are indexed by resolution level, where 0 is the finest.

    Shape:
        - Input: (N, in_channels, D, H, W).
        - Output: (N, num_classes, D, H, W), or with `deep_supervision` a list of five tensors with strides 1 to 16.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of output channels, including the background.
        ratios: Expansion ratio of each of the nine stages: four encoder stages, the bottleneck, four decoder stages.
        blocks: Number of blocks in each of the nine stages.
        kernel_size: Side of the depthwise kernels in voxels. It must be odd and at least 3.
        base_channels: Width of the first stage. It doubles with each level.
        conv: Factory of the depthwise convolutions, which takes the arguments of `nn.Conv3d`.
        conv_transpose: Factory of the transposed depthwise convolutions of the up blocks.
        block_conv: Factory that replaces `conv` for the convolutions of stride 1.
        deep_supervision: Whether `forward` returns the logits of all five heads.
        activation_checkpointing: Whether training recomputes each block in the backward pass to save memory.

    Raises:
        InputError: If `ratios` or `blocks` does not have nine entries, `kernel_size` is even or below 3, or a channel
            count is below 1.
    """

    head_strides = tuple((2**level,) * 3 for level in range(LEVELS))
    is_fused = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        ratios: Sequence[int],
        blocks: Sequence[int],
        *,
        kernel_size: int = 5,
        base_channels: int = 32,
        conv: ConvFactory = OptimizedConv3d,
        conv_transpose: ConvFactory = OptimizedConvTranspose3d,
        block_conv: ConvFactory | None = None,
        deep_supervision: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if len(ratios) != 2 * LEVELS - 1 or len(blocks) != 2 * LEVELS - 1:
            raise InputError(
                f"ratios and blocks must each have nine entries, one per stage, got {ratios} and {blocks}."
            )
        if kernel_size < 3 or kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd and at least 3, got {kernel_size}.")
        if min(in_channels, num_classes, base_channels) < 1:
            raise InputError(
                "in_channels, num_classes and base_channels must each be at least 1, "
                f"got {in_channels}, {num_classes} and {base_channels}."
            )
        widths = [base_channels * 2**level for level in range(LEVELS)]

        def create_depthwise(width: int, stride: int, transposed: bool) -> nn.Module:
            if transposed:
                factory = conv_transpose
            elif block_conv and stride == 1:
                factory = block_conv
            else:
                factory = conv
            return factory(width, width, kernel_size, stride, kernel_size // 2, groups=width)

        def create_stage(level: int, index: int) -> nn.ModuleList:
            width = widths[level]
            return nn.ModuleList(
                Block(create_depthwise(width, 1, False), width, width, ratios[index]) for _ in range(blocks[index])
            )

        upper_levels = range(LEVELS - 1)
        self.activation_checkpointing = activation_checkpointing
        self.stem = OptimizedConv3d(in_channels, base_channels, 1)
        stages = nn.ModuleList(create_stage(level, level) for level in range(LEVELS))
        self.stages = cast("Sequence[Sequence[Block]]", stages)
        self.downs = nn.ModuleList(
            DownBlock(create_depthwise, widths[level], ratios[level + 1]) for level in upper_levels
        )
        self.decoder = Decoder([OptimizedConv3d(width, num_classes, 1) for width in widths], deep_supervision)
        self.decoder.ups = nn.ModuleList(
            UpBlock(create_depthwise, widths[level + 1], ratios[-1 - level]) for level in upper_levels
        )
        self.decoder.stages = nn.ModuleList(create_stage(level, -1 - level) for level in upper_levels)
        self.register_load_state_dict_pre_hook(_convert_external_state_dict)

    def compute_features(self, x: Tensor) -> list[Tensor]:
        decoder_stages = cast("Sequence[Sequence[Block]]", self.decoder.stages)
        levels = [self._run_blocks(self.stages[0], self.stem(x))]
        for level, down in enumerate(self.downs):
            levels.append(self._run_blocks([down, *self.stages[level + 1]], levels[level]))
        for level in reversed(range(LEVELS - 1)):
            levels[level] = self._run_block(self.decoder.ups[level], levels[level + 1], levels[level])
            levels[level] = self._run_blocks(decoder_stages[level], levels[level])
        return levels

    def _run_blocks(self, blocks: Iterable[nn.Module], x: Tensor) -> Tensor:
        for block in blocks:
            x = self._run_block(block, x)
        return x

    def _run_block(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        if self.activation_checkpointing and self.training:
            return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
        return block(*inputs)


def _convert_external_state_dict(network: MedNeXt, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook that converts a state dict of the original MedNeXt or of MONAI's in place."""
    if prefix + FIRST_HEAD not in state_dict:
        return
    keys = [key for key in state_dict if key.startswith(prefix)]
    source_state_dict = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
    # A source without deep supervision has only the first head, so the other heads keep their weights.
    state_dict.update(network.decoder.seg_layers.state_dict(prefix=prefix + "decoder.seg_layers."))
    state_dict.update({prefix + key: value for key, value in convert_state_dict(source_state_dict).items()})


def create_mednext(
    size: str = "S",
    in_channels: int = 1,
    num_classes: int = 14,
    kernel_size: int = 5,
    num_bases: int | None = DEFAULT_NUM_BASES,
    deep_supervision: bool = False,
    *,
    base_channels: int = 32,
    seed: int = 0,
    options: BasisOptions | None = None,
    blocks: int | Sequence[int] | None = None,
    activation_checkpointing: bool = False,
    block_conv: ConvFactory | None = None,
) -> MedNeXt:
    """Create a MedNeXt of a standard size, by default with WMCG depthwise convolutions.

    Args:
        size: `"S"`, `"B"`, `"M"` or `"L"`.
        in_channels: Number of image channels.
        num_classes: Number of output channels, including the background.
        kernel_size: Side of the depthwise kernels in voxels. It must be odd and at least 3.
        num_bases: Number of WMCG bases per channel, from 1 to `kernel_size ** 3`. `None` gives plain convolutions.
        deep_supervision: Whether `forward` returns the logits of all five heads.
        base_channels: Width of the first stage. It doubles with each level.
        seed: Seed of the random transforms of the bases. It does not affect the initial weights.
        options: Options of the bases. `None` uses the defaults of `BasisOptions`.
        blocks: Number of blocks in every stage, or nine numbers, one per stage. `None` uses the numbers of `size`.
        activation_checkpointing: Whether training recomputes each block in the backward pass to save memory.
        block_conv: Factory for the depthwise convolutions of stride 1, such as `SE3Conv3d`.

    Returns:
        A `MedNeXt` that maps (N, in_channels, D, H, W) to logits of shape (N, num_classes, D, H, W).

    Raises:
        InputError: If an argument is out of range, or the bases need more than half of the free memory.

    Examples:
        >>> network = create_mednext("S", in_channels=1, num_classes=14)
        >>> network(torch.randn(1, 1, 32, 32, 32)).shape
        torch.Size([1, 14, 32, 32, 32])
    """
    if size not in SIZES:
        raise InputError(f"size must be one of {', '.join(SIZES)}, got {size!r}.")
    ratios, default_blocks = SIZES[size]
    conv: ConvFactory = OptimizedConv3d
    conv_transpose: ConvFactory = OptimizedConvTranspose3d
    if num_bases is not None:
        require_memory([(base_channels * (2**LEVELS - 1), min(num_bases, kernel_size**3), kernel_size)])
        pool = BasisPool()
        conv = partial(WMCGConv3d, num_bases=num_bases, seed=seed, options=options, pool=pool)
        conv_transpose = partial(WMCGConvTranspose3d, num_bases=num_bases, seed=seed, options=options, pool=pool)
    if isinstance(blocks, int):
        blocks = [blocks] * len(default_blocks)
    return MedNeXt(
        in_channels,
        num_classes,
        ratios,
        blocks or default_blocks,
        kernel_size=kernel_size,
        base_channels=base_channels,
        conv=conv,
        conv_transpose=conv_transpose,
        block_conv=block_conv,
        deep_supervision=deep_supervision,
        activation_checkpointing=activation_checkpointing,
    )
