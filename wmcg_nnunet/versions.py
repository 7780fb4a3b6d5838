"""The versions of Python and of the packages that affect results."""

import platform
from importlib import metadata

PACKAGES = ("wmcg-nnunet", "torch", "triton", "nnunetv2")


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        installed_versions = (distribution.version for distribution in metadata.distributions(name=name))
        versions[name] = next(installed_versions, "not installed")
    return versions
