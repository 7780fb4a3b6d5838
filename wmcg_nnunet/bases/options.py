"""Options of the WMCG filter bases."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat


class BasisOptions(BaseModel):
    """The basis functions of a WMCG layer, and the distribution of each channel pair's random transform.

    Instances are immutable. The defaults are those of the WMCG paper.

    Attributes:
        basis: `"sfb"` for spherical Fourier-Bessel functions, `"windowed"` for Fourier-Bessel functions that are zero
            from the radius `kernel_size / 2` on, or `"sph"` for spherical harmonics on Gaussian rings.
        rotation: `"paper"` for random rotations about the first and third axes, `"uniform"` for rotations drawn
            uniformly from SO(3), or `"none"`.
        max_shear: Largest shear angle as a multiple of pi, in [0, 0.5).
        min_scale: Lower bound of the log-uniform scale factor, in [0.25, 4].
        max_scale: Upper bound of the scale factor, in [0.25, 4].
        scale_per_axis: Whether each axis has an independent scale factor.
        shift: Whether each channel pair's filters get a random circular shift.
        frequency_weighting: Exponent `p` in [0, 8]. Each basis is scaled by `(frequency / lowest_frequency) ** -p`.
        voxel_size: Voxel spacing in millimeters, in the order (D, H, W). If given, the transforms act in physical
            space instead of on the voxel grid.

    Raises:
        pydantic.ValidationError: If a value is out of range, `min_scale` is above `max_scale`, or
            `frequency_weighting` is combined with `basis="sph"`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    basis: Literal["sfb", "windowed", "sph"] = "sfb"
    rotation: Literal["paper", "uniform", "none"] = "paper"
    max_shear: float = Field(0.25, ge=0, lt=0.5, description="largest shear angle, as a multiple of pi")
    min_scale: float = Field(1.0, ge=0.25, le=4)
    max_scale: float = Field(2.0, ge=0.25, le=4)
    scale_per_axis: bool = False
    shift: bool = True
    frequency_weighting: float = Field(0, ge=0, le=8, description="p in the basis gain frequency ** -p")
    voxel_size: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None

    def model_post_init(self, context: object) -> None:
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale {self.min_scale} is above max_scale {self.max_scale}; lower min_scale")
        if self.frequency_weighting and self.basis == "sph":
            raise ValueError("the rings of basis 'sph' have no frequency; set frequency_weighting to 0")
