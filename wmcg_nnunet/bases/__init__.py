"""Filter bases: spherical harmonics, radial functions, random affine transforms and orthonormalization."""
