import pytest
import torch
from numerics import assert_close

from wmcg_nnunet.diagnostics import profile
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.compared.mixers import LargeKernelAttention, PairedAttention
from wmcg_nnunet.network_architectures.compared.unetr import UNETR
from wmcg_nnunet.network_architectures.compared.unetr_pp import MixerUNet

BTCV = (48, 192, 192)
PANCREAS = (96, 96, 96)


@pytest.mark.parametrize(
    ("trainer", "dataset", "patch", "count"),
    [
        ("UXNet", "pancreas", PANCREAS, 53_005_922),
        ("UXNet", "btcv", BTCV, 53_006_510),
        ("RepUXNet", "pancreas", PANCREAS, 65_827_682),
        ("RepUXNet", "btcv", BTCV, 65_828_270),
        ("RepUXNet_WMCG", "pancreas", PANCREAS, 50_509_346),
        ("RepUXNet_SE3", "pancreas", PANCREAS, 47_562_626),
        ("UNETRpp", "btcv", (64, 128, 128), 42_952_850),
        ("UNETRpp", "btcv", (64, 192, 192), 42_974_610),
        ("UNETRpp", "pancreas", PANCREAS, 96_768_106),
        ("DLKA", "pancreas", PANCREAS, 62_067_079),
        ("DLKA_WMCG", "pancreas", PANCREAS, 62_394_823),
        ("DLKA_SE3", "pancreas", PANCREAS, 61_676_743),
        ("MedNeXt_S_k5_SE3", "btcv", BTCV, 5_632_326),
        ("MedNeXt_S_k5_REP", "btcv", BTCV, 5_994_438),
    ],
)
def test_parameter_counts(trainer, dataset, patch, count, skip_sampling):
    network, _ = profile.build_network(f"nnUNetTrainer{trainer}", dataset, patch)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


def test_multiply_accumulates_match_paper():
    network, _ = profile.build_network("nnUNetTrainerUXNet", "pancreas", PANCREAS)
    counts = profile.count_operations(network, PANCREAS)
    assert counts["macs"] / 1e9 == pytest.approx(profile.PAPER["pancreas"]["UXNet"][1], rel=0.01)


def test_paired_attention_matches_per_head_reference():
    mixer = PairedAttention(8, 12, 0).eval()
    x = torch.randn(1, 8, 2, 2, 3)
    torch.nn.init.uniform_(mixer.temperatures, 0.5, 2)
    projections = (mixer.qkvv.weight @ x.view(8, 12)).view(4, 4, 2, 12)
    channel = []
    spatial = torch.empty(2, 4, 12)
    for head in range(4):
        query, key, channel_value, spatial_value = projections[:, head]
        query = query / query.norm(dim=1, keepdim=True)
        unit_key = key / key.norm(dim=1, keepdim=True)
        channel.append((mixer.temperatures[0, head] * query @ unit_key.T).softmax(1) @ channel_value)
        weights = (mixer.temperatures[1, head] * query.T @ mixer.project(key)).softmax(1)
        spatial[:, head] = (weights @ mixer.project(spatial_value).T).T
    expected = torch.cat([mixer.spatial_out(spatial.view(12, 8)), mixer.channel_out(torch.cat(channel).T)], 1)
    assert_close(mixer(x).reshape(8, 12), expected.T, 1e-5)


def test_fixed_patch_size_pads_smaller_inputs_and_rejects_larger_ones():
    network = MixerUNet(PairedAttention, 1, 2, (20, 30, 100), 4).eval()
    assert network.fixed_size == [32, 32, 128]
    assert network(torch.randn(1, 1, 5, 32, 9)).shape == (1, 2, 5, 32, 9)
    with pytest.raises(InputError, match="up to"):
        network(torch.randn(1, 1, 33, 8, 8))


@pytest.mark.parametrize("mixer", [PairedAttention, LargeKernelAttention])
@pytest.mark.parametrize("num_classes", [2, 14])
def test_mixer_unet_initially_predicts_background(mixer, num_classes):
    network = MixerUNet(mixer, 1, num_classes, (16, 16, 32), 8, deep_supervision=True)
    with torch.no_grad():
        outputs = network(torch.randn(2, 1, 16, 16, 32))
    for logits in outputs:
        assert (logits.softmax(1)[:, 0] - 0.95).abs().max() < 1e-5


def test_unetr_without_monai(monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.network_architectures.compared.unetr.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install '\.\[monai\]'"):
        UNETR(1, 2, PANCREAS)
