"""Conversion of state dicts from the original MedNeXt and from MONAI's MedNeXt."""

import re

from torch import Tensor

LEVELS = 5
ORIGINAL_NAMES = {
    r"enc_block_(\d)\.": r"stages.\1.",
    r"bottleneck\.": f"stages.{LEVELS - 1}.",
    r"down_(\d)\.": r"downs.\1.",
    r"up_(\d)\.": r"decoder.ups.\1.",
    r"dec_block_(\d)\.": r"decoder.stages.\1.",
    r"out_(\d)\.conv_out\.": r"decoder.seg_layers.\1.",
}
# MONAI numbers its decoder modules from the coarsest level.
MONAI_NAMES = {f"enc_stages.{level}.": f"enc_block_{level}." for level in range(LEVELS - 1)}
for _level in range(LEVELS - 1):
    MONAI_NAMES |= {
        f"down_blocks.{_level}.": f"down_{_level}.",
        f"up_blocks.{LEVELS - 2 - _level}.": f"up_{_level}.",
        f"dec_stages.{LEVELS - 2 - _level}.": f"dec_block_{_level}.",
        f"out_blocks.{LEVELS - 2 - _level}.": f"out_{_level + 1}.",
    }
FIRST_HEAD = "out_0.conv_out.weight"  # a key of both formats


def convert_key(key: str) -> str:
    for monai_prefix, original in MONAI_NAMES.items():
        if key.startswith(monai_prefix):
            key = original + key.removeprefix(monai_prefix)
    for original, replacement in ORIGINAL_NAMES.items():
        if match := re.match(original, key):
            return match.expand(replacement) + key[match.end() :]
    return key


def convert_state_dict(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys, and transpose the head weights, which are transposed convolutions in both source formats."""
    return {
        convert_key(key): value.transpose(0, 1) if key.endswith("conv_out.weight") else value
        for key, value in state.items()
        if key != "dummy_tensor"
    }
