import torch

from wmcg_nnunet.ops import host_memory
from wmcg_nnunet.ops.volumes import allocate_volume


def allocate_large_volume(depth=17):
    return allocate_volume(torch.empty(0), 1, 16, depth, 64, 64)


def test_memory_is_reused_only_after_all_views_are_freed():
    view = allocate_large_volume().fill_(1)[0, 3].detach()
    address = view.untyped_storage().data_ptr()
    other = allocate_large_volume().fill_(2)
    assert other.data_ptr() != address
    assert (view == 1).all()
    del view
    assert allocate_large_volume().data_ptr() == address
    assert address % 64 == 0
    assert other.is_contiguous(memory_format=torch.channels_last_3d)


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(host_memory, "MAX_IDLE_BYTES", 12 * 2**20)
    for depth in range(17, 25):
        allocate_large_volume(depth)
    assert 0 < sum(map(len, host_memory._free_blocks.values())) <= 12 * 2**20
