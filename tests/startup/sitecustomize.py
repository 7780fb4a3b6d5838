"""Runs first in each interpreter that the tests start, since conftest.py adds this directory to PYTHONPATH."""

import gc

# Collections during the imports of PyTorch and nnU-Net take a sixth of their time.
gc.set_threshold(1_000_000)
