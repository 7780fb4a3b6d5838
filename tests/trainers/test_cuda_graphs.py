"""The logic around graph capture. The capture needs a GPU, where the loss-curve test and `wmcg doctor` run it."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.trainers import cuda_graphs


@pytest.mark.parametrize(("fault", "message"), [(None, ""), ("wrong", "gradients differ")])
def test_graphs_replay_only_if_they_give_the_eager_gradients(fault, message, monkeypatch, caplog):
    replays = []
    captured = []

    def make_graphed_callables(module, arguments, **options):
        captured.append(weakref.ref(module))
        eager = module.forward
        module.forward = lambda x: replays.append(1) or eager(arguments[0] if fault == "wrong" else x)

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    network = nn.Linear(8, 8)
    x = torch.randn(4, 8)
    assert cuda_graphs.capture_graphs(network, x.clone(), nullcontext) == (fault is None)
    assert message in caplog.text
    assert (captured[0]() is None) == (fault is not None)
    replays.clear()
    network(x)
    network(x[:2])
    with torch.no_grad():
        network(x)
    assert len(replays) == (fault is None)
    cuda_graphs.release_graphs(network)
    assert captured[0]() is None
    network(x)
    assert len(replays) == (fault is None)


def test_a_failed_capture_raises_an_error_that_names_the_fix(monkeypatch):
    def make_graphed_callables(module, arguments, **options):
        raise RuntimeError("not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    with pytest.raises(InputError, match=r"not permitted.*cuda_graphs"):
        cuda_graphs.capture_graphs(nn.Linear(8, 8), torch.randn(4, 8), nullcontext)
