"""MONAI's UNETR (Hatamizadeh et al. 2022), with nnU-Net's conventions."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.conventions import Decoder, SegmentationNetwork

HIDDEN_PER_CHANNEL = 48


class UNETR(SegmentationNetwork):
    """UNETR with one head. Its positional embeddings fix the patch size, and smaller inputs are padded to it."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        patch_size: Sequence[int],
        base_channels: int = 16,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        if find_spec("monai") is None:
            raise InputError("UNETR requires MONAI. Run `pip install '.[monai]'` in this package's source directory.")
        with warnings.catch_warnings(action="ignore"):
            from monai.networks import nets

        self.fixed_size = self.get_padded_size(patch_size)
        hidden_size = HIDDEN_PER_CHANNEL * base_channels
        self.body = nets.UNETR(in_channels, num_classes, self.fixed_size, base_channels, hidden_size, 4 * hidden_size)
        self.decoder = Decoder([self.body.out], deep_supervision)
        self.body.out = nn.Identity()
        # MONAI builds a cross-attention that UNETR never calls, and DDP fails on unused parameters.
        for block in self.body.vit.blocks:
            block.cross_attn = block.norm_cross_attn = None

    def compute_features(self, x: Tensor) -> list[Tensor]:
        return [self.body(x)]
