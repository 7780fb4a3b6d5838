"""The operations around the network in prediction: accumulating windows, and taking the argmax on another grid."""

from types import ModuleType

from torch import Tensor

from wmcg_nnunet.ops.dispatch import Operation, select_backend

STITCHING = Operation("stitching", __name__)


def get_kernels(logits: Tensor) -> ModuleType:
    """Return the backend module for `logits`. On a GPU, native PyTorch already reaches the memory bandwidth."""
    on_cpu = logits.device.type == "cpu" and select_backend(logits.device, logits.dtype)[0] == "cpu"
    return STITCHING.get_module("cpu" if on_cpu else "reference")
