"""Segmentation networks. They follow nnU-Net's attribute conventions, but do not import nnU-Net."""
