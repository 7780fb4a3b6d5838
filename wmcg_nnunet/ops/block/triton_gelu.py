"""GELU and its slope for the Triton kernels, where erf or an exponential and a division would dominate.

The normal distribution function is (1 + tanh(h P(h^2))) / 2, with P fitted so that GELU is within 4e-5 and its slope
within 1e-4. The GPU's one-instruction tanh adds at most 5e-4 of its value.
"""

import triton
import triton.language as tl

P0 = tl.constexpr(0.797422676)
P1 = tl.constexpr(0.0370045892)
P2 = tl.constexpr(-0.000347973539)
MAX_SQUARE = tl.constexpr(36.0)  # tanh has saturated here, and P changes sign for larger arguments
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter cannot run inline assembly
        return 2 * tl.sigmoid(tl.clamp(2 * x, -40.0, 40.0)) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def compute_gelu_and_slope(h: tl.tensor, half: tl.tensor) -> tuple:
    """Return GELU and its derivative. `half` is 0.5, or 0 to mask both. The compiler removes an unused result."""
    square = tl.minimum(h * h, MAX_SQUARE)
    t = _tanh(h * (P0 + square * (P1 + square * P2)))
    cdf = half + half * t
    activation = h * cdf
    # (1 - t^2) / 2 = cdf (1 - t)
    density_term = activation * (P0 + square * (3 * P1 + square * (5 * P2)))
    return activation, cdf + (density_term - density_term * t)
