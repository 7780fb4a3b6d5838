"""Inference with trained models: segmenting scans, writing the results and exporting networks."""
