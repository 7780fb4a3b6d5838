"""A fake A100. Its tensors are meta tensors that Python sees on cuda:0, so the package takes its CUDA branches.

It patches torch permanently, so it needs its own process.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import MagicMock

import torch
import triton
from meta_cache import META, MetaCache
from torch._library.custom_ops import OPDEFS
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

from wmcg_nnunet.ops import validation

CUDA = torch.device("cuda", 0)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd  # ops that decompose into other ops
OPS_WITHOUT_LAUNCH = ("_unsafe_view", "detach", "lift_fresh", "record_stream", "promote_types")


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_meta


def list_tensors(values):
    """Return the tensors in nested lists and tuples. This is several times faster than PyTorch's `tree_leaves`."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += list_tensors(value)
    return tensors


def replace_cuda_device(value):
    return META if isinstance(value, torch.device) and value.type == "cuda" else value


@cache
def is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE)


class FakeCudaMode(TorchDispatchMode):
    """Counts launches, host synchronizations and live bytes, and rejects operands on two devices."""

    def __init__(self):
        super().__init__()
        self.inside_torch = False
        self.launches = Counter()
        self.synchronizations = Counter()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.storages = set()
        self.kernels = {}  # each distinct Triton launch
        self.conv_dtypes = set()
        self.meta_cache = MetaCache()

    @contextmanager
    def count_operations(self):
        self.launches.clear()
        self.synchronizations.clear()
        self.conv_dtypes.clear()
        self.peak_bytes = self.live_bytes
        counts = {}
        yield counts
        counts |= {
            "launches": self.launches.total(),
            "synchronizations": dict(self.synchronizations),
            "peak_gb": self.peak_bytes / 1e9,
        }
        counts |= {"most_common": self.launches.most_common(8), "conv_dtypes": sorted(self.conv_dtypes)}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = op.overloadpacket.__name__
        if "conv" in name:
            self.conv_dtypes.add(str(args[0].dtype))
        if op.namespace == "wmcg":
            with self:
                return OPDEFS[op.name()]._init_fn(*args, **kwargs)
        args = tuple(map(replace_cuda_device, args))
        kwargs = {key: replace_cuda_device(value) for key, value in kwargs.items()}
        if is_composite(op):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        moved = name == "_to_copy" and kwargs.get("device") == META and is_on_gpu(args[0])
        if moved and kwargs.get("dtype", args[0].dtype) == args[0].dtype:
            return args[0].detach()
        kwargs.pop("pin_memory", None)
        operands = list_tensors((*args, *kwargs.values()))
        if not any(map(is_on_gpu, operands)) and kwargs.get("device") != META:
            return op(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal", "is_nonzero"):
            self.synchronizations[name] += 1
            return args[0].dtype == torch.bool if not args[0].is_floating_point() else 0.0
        if name == "_to_copy" and kwargs.get("device", META) != META:
            self.synchronizations.update([] if kwargs.get("non_blocking") else ["copy to the host"])
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if name in ("_to_copy", "copy_"):
            if not all(map(is_on_gpu, operands)) and not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.synchronizations["copy to the device"] += 1
        else:
            self.require_one_device(name, operands)
        self.inside_torch = True
        try:
            has_meta_kernel = name != "_fused_sgd_"
            result = self.meta_cache.run(op, args, kwargs, operands) if has_meta_kernel else None
        finally:
            self.inside_torch = False
        self.record_op(op, operands, [value for value in list_tensors([result]) if is_on_gpu(value)])
        return result

    def require_one_device(self, name, operands):
        if any(not is_on_gpu(value) and value.ndim for value in operands):
            raise RuntimeError(f"{name} has operands on the CPU and on the GPU")

    def record_op(self, op, operands, results):
        name = op.overloadpacket.__name__
        if not op.is_view and "empty" not in name and name not in OPS_WITHOUT_LAUNCH:
            self.launches[name] += 1
        for storage in (result.untyped_storage() for result in results):
            if storage._cdata not in self.storages:
                self.storages.add(storage._cdata)
                self.live_bytes += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.live_bytes)
                weakref.finalize(storage, self.release_storage, storage._cdata, storage.nbytes())

    def release_storage(self, key, size):
        self.storages.discard(key)
        self.live_bytes -= size

    def record_launch(self, kernel, args, grid, options):
        tensors = [value for value in (*args, *options.values()) if isinstance(value, torch.Tensor)]
        assert all(map(is_on_gpu, tensors)), f"{kernel.__name__} got a tensor on the CPU"
        assert grid[0] < 2**31 and all(0 < n < 2**16 for n in grid[1:]), f"{kernel.__name__} has the grid {grid}"
        arguments = [("tensor", str(a.dtype)[6:]) if isinstance(a, torch.Tensor) else a for a in args]
        call = kernel.__module__, kernel.__name__, arguments, options
        self.kernels[repr(call)] = call
        self.launches[kernel.__name__] += 1


def install_fake_cuda(mode_class=FakeCudaMode):
    gpu = mode_class()
    real_device = torch.Tensor.device
    torch.Tensor.device = property(lambda x: CUDA if x.is_meta and not gpu.inside_torch else real_device.__get__(x))
    torch.Tensor.is_cuda = property(lambda x: x.is_meta and not gpu.inside_torch)
    torch.Tensor.record_stream = lambda *_: None
    stub_results = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (8, 0),
        "get_arch_list": ["sm_80"],
        "get_device_name": "a fake GPU",
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_of": nullcontext(),
        "stream": nullcontext(),
        "Stream": MagicMock(),
        "current_stream": MagicMock(),
        "_lazy_init": None,
        "empty_cache": None,
        "make_graphed_callables": None,
    }
    for name, value in stub_results.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.synchronize = lambda *_: gpu.synchronizations.update(["synchronize"])
    torch.accelerator.current_accelerator = lambda *_, **__: None
    real_generator = torch.Generator
    torch.Generator = type("Generator", (), {"__new__": lambda *_: real_generator()})
    _foreach_utils._get_foreach_kernels_supported_devices = lambda: ["cuda", "meta"]
    validation.measure_gpu_milliseconds = lambda _: 1.0  # the validation has just run the same call

    triton.JITFunction.run = lambda kernel, *args, grid, warmup, **options: gpu.record_launch(
        kernel, args, grid, options
    )
    return gpu
