"""Every patch of nnU-Net, and every difference between its supported versions. Each module states its reason.

Every Python start-up imports this package, so it imports nothing.
"""
