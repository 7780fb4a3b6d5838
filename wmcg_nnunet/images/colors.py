"""The display color of each label. None is gray or brown, so all are distinct from a scan and from each other."""

import colorsys

PALETTE = (
    "ff2d2d",
    "1ee65a",
    "2f7bff",
    "ffe600",
    "ff3df2",
    "00e5ff",
    "ff9100",
    "9d4dff",
    "c6ff70",
    "ffa8c8",
    "00a38f",
    "a8c8ff",
    "c2004f",
    "3f8f00",
)
GOLDEN_RATIO = 0.618034


def get_label_color(label: int) -> tuple[float, float, float]:
    """Return the RGB color of `label`, with components from 0 to 1."""
    if label <= len(PALETTE):
        red, green, blue = bytes.fromhex(PALETTE[label - 1])
        return red / 255, green / 255, blue / 255
    hue = label * GOLDEN_RATIO % 1
    saturation = (0.55, 0.8)[label % 2]
    value = (1.0, 0.8, 0.9)[label % 3]
    return colorsys.hsv_to_rgb(hue, saturation, value)
