import numpy as np
import pytest


@pytest.fixture
def skip_sampling(monkeypatch):
    """Skip sampling the bases, which does not affect the parameter count."""
    monkeypatch.setattr(
        "wmcg_nnunet.layers.basis.sample_bases", lambda m, k, n, _: np.zeros((len(m), 1, k, k, k), np.float32)
    )
