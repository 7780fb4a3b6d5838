"""The layers and blocks behave like PyTorch's native modules."""

import pytest
import torch
from numerics import assert_close
from torch import nn

from wmcg_nnunet import WMCGConv3d, WMCGConvTranspose3d, create_mednext, to_plain, to_wmcg


def create_depthwise(cls=WMCGConv3d, size=5, stride=1, **options):
    return cls(4, 4, size, stride, size // 2, groups=4, **options)


def create_tiny_network():
    return create_mednext("S", 4, 3, base_channels=2, blocks=1)


@pytest.mark.parametrize("make", [create_depthwise, create_tiny_network])
def test_function_transforms(make):
    module = make()
    x, tangent = torch.randn(2, 1, 4, 16, 16, 32)
    results = []
    for model in (module, to_plain(module)):
        forward = torch.func.jvp(model, (x,), (tangent,))[1]
        backward = torch.func.grad(lambda x, model=model: model(x).square().sum())(x)
        results.append([forward, backward, torch.vmap(model)(torch.stack([x, tangent]))])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("cls", [WMCGConv3d, WMCGConvTranspose3d])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 1), (5, 2), (9, 1)])
@pytest.mark.parametrize("shape", [(2, 4, 6, 7, 8), (1, 4, 1, 5, 5), (1, 4, 64, 64, 72)])
def test_in_place_activation_after_layer_without_bias(cls, size, stride, shape):
    module = nn.Sequential(create_depthwise(cls, size, stride, bias=False), nn.ReLU(inplace=True))
    x = torch.randn(shape)
    reference = nn.Sequential(module[0], nn.ReLU())
    assert_close(*(torch.autograd.grad(model(x).sum(), module[0].weight)[0] for model in (module, reference)), 1e-5)


@pytest.mark.parametrize("make", [create_depthwise, create_tiny_network])
def test_integer_input_raises(make):
    with pytest.raises(RuntimeError, match="type"):
        make()(torch.ones(1, 4, 16, 16, 32, dtype=torch.int16))


def test_a_block_calls_layers_that_are_hooked_or_replaced():
    network = create_tiny_network()
    x = torch.randn(1, 4, 16, 16, 32)
    called_layers = []
    blocks = [network.stages[0][0], network.downs[0], network.decoder.ups[0]]
    before = network(x)
    for block in blocks:
        for layer in block.children():
            handle = layer.register_forward_hook(lambda layer, *_: called_layers.append(layer))
            assert_close(network(x), before, 1e-4)
            assert called_layers.pop() is layer
            handle.remove()
    for block in blocks:
        block.norm = nn.Identity()
    assert_close(network(x), to_plain(network)(x), 1e-4)
    assert (network(x) - before).abs().max() > 0.01


def test_to_wmcg_preserves_function_by_default_and_warns_with_fewer_bases(recwarn):
    plain = nn.Sequential(nn.Conv3d(4, 4, 5, groups=4), nn.Conv3d(4, 2, 3))
    x = torch.randn(1, 4, 9, 9, 9)
    assert_close(to_wmcg(plain)(x), plain(x), 1e-4)
    assert not recwarn
    kernel = to_wmcg(plain[0], 27).kernel()
    assert f"{(kernel - plain[0].weight).norm() / plain[0].weight.norm():.1%}" in str(recwarn.pop().message)
