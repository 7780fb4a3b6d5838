"""Replays a network's forward and backward passes as CUDA graphs, so that a step costs two launches."""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops import dispatch
from wmcg_nnunet.ops.comparison import compute_relative_error

GRADIENT_TOLERANCE = 0.05  # relative
Logits = Tensor | list[Tensor]


class _CapturedModule(nn.Module):
    """Calls the network's `forward` directly, because graph capture rejects a module that has hooks."""

    def __init__(self, network: nn.Module, autocast: Callable[[], AbstractContextManager]) -> None:
        super().__init__()
        self.network = network
        self.eager_forward = network.forward
        self.autocast = autocast

    def forward(self, x: Tensor) -> Logits:
        with self.autocast():  # entered here, so that the captured backward pass runs outside autocast
            return self.eager_forward(x)


def _compute_gradients(network: nn.Module, x: Tensor) -> Tensor:
    outputs = tree_leaves(network(x))
    generator = torch.Generator(x.device).manual_seed(0)
    noise = [0.01 * torch.randn(out.shape, generator=generator, dtype=out.dtype, device=x.device) for out in outputs]
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(outputs, parameters, noise)])


def capture_graphs(network: nn.Module, example: Tensor, autocast: Callable[[], AbstractContextManager]) -> bool:
    """Make `network` replay CUDA graphs in training mode, if they reproduce the eager gradients.

    Call this before DDP wraps the network and before any thread pins memory.

    Args:
        network: A network without dropout or running statistics. Its `forward` is replaced.
        example: An input batch. Inputs of any other shape run eagerly.
        autocast: Creates the autocast context of the forward pass.

    Returns:
        Whether the graphs are used.

    Raises:
        InputError: If the capture fails.
    """
    module = _CapturedModule(network, autocast)
    probe = torch.randn_like(example)
    calls_before = dispatch.call_counts.copy()
    # This also selects the kernels, which cannot happen during a capture.
    expected = _compute_gradients(module, probe)
    calls = dispatch.call_counts - calls_before
    torch.cuda.empty_cache()
    # The graphs keep the gradients' accumulators on the stream of the capture, which autograd handles but warns of.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    try:
        torch.cuda.make_graphed_callables(module, (example,), num_warmup_iters=1)
    except Exception as failure:
        # The stream and the random generator may still be capturing, and nothing public resets them.
        raise InputError(
            f"Capturing the step as CUDA graphs failed ({type(failure).__name__}: {failure}). Nothing is lost: set "
            "cuda_graphs to false with `wmcg configure`, and run the same command again."
        ) from failure
    error = compute_relative_error(_compute_gradients(module, probe), expected)
    if not error <= GRADIENT_TOLERANCE:
        # The graphs are in reference cycles, and hold the memory of a full step.
        del module
        gc.collect()
        torch.cuda.empty_cache()
        dispatch.logger.warning(
            "wmcg: the step runs without CUDA graphs: their gradients differ by %.1f%%", 100 * error
        )
        return False
    network.forward = _create_graphed_forward(module, example.shape, calls)
    return True


def release_graphs(network: nn.Module) -> None:
    """Undo `capture_graphs`, if it was called, and free the graphs' memory."""
    # The gradients of a replayed step are in the graphs' memory.
    network.zero_grad(set_to_none=True)
    if hasattr(network.forward, "eager_forward"):
        network.forward = network.forward.eager_forward
    gc.collect()
    torch.cuda.empty_cache()


def _create_graphed_forward(
    module: _CapturedModule, shape: torch.Size, calls: Counter[str]
) -> Callable[[Tensor], Logits]:
    def forward(x: Tensor) -> Logits:
        if x.shape != shape or not torch.is_grad_enabled() or not module.network.training:
            return module.eager_forward(x)
        dispatch.call_counts.update(calls)
        return module(x)

    forward.eager_forward = module.eager_forward  # type: ignore[attr-defined]
    return forward
