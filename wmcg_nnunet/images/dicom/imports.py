"""Imports pydicom so that a user's module or directory named `dl` cannot break it."""

import sys
from importlib import import_module

# GDCM, which pydicom imports, assumes that whatever has these names is Python 2's module of dlopen flags.
PYTHON2_MODULE_NAMES = ("dl", "DLFCN")


def import_pydicom() -> None:
    if "pydicom" in sys.modules:
        return
    # nibabel suppresses a failed import of pydicom, whose leftover submodules a new import would not bind again.
    for name in [name for name in sys.modules if name.startswith("pydicom.")]:
        del sys.modules[name]
    user_modules = {name: sys.modules[name] for name in PYTHON2_MODULE_NAMES if name in sys.modules}
    sys.modules.update(dict.fromkeys(PYTHON2_MODULE_NAMES))  # type: ignore[arg-type]  # None raises ImportError
    try:
        import_module("pydicom")
    finally:
        for name in PYTHON2_MODULE_NAMES:
            del sys.modules[name]
        sys.modules.update(user_modules)
