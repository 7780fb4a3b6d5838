"""Segmentation metrics, reports, and measurements of robustness and equivariance."""
