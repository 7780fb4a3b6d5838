"""Hands `nnUNetv2_train -pretrained_weights` to the trainer.

nnU-Net loads that file directly into the network. It would overwrite the bases, reject another `num_bases`, and not
check the source's training cases. The patch is applied at run time, so it also works without the import hook.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary, WeakMethod

from nnunetv2.run import load_pretrained_weights as upstream
from torch import nn

_loaders: WeakKeyDictionary[nn.Module, WeakMethod] = WeakKeyDictionary()
_upstream_load = upstream.load_pretrained_weights


def _load_pretrained_weights(network: nn.Module, fname: str, verbose: bool = False) -> None:
    if network in _loaders and (load := _loaders[network]()):
        load(Path(fname))
    else:
        _upstream_load(network, fname, verbose)


def register_loader(network: nn.Module, load: Callable[[Path], None]) -> None:
    """Make nnU-Net call `load`, a bound method, for pretrained weights of `network`."""
    _loaders[network] = WeakMethod(load)
    for name in (upstream.__name__, "nnunetv2.run.run_training", "__main__", "__mp_main__"):
        if getattr(sys.modules.get(name), "load_pretrained_weights", None) is _upstream_load:
            sys.modules[name].load_pretrained_weights = _load_pretrained_weights  # type: ignore[attr-defined]
