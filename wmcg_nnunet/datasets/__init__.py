"""Converters of public datasets, synthetic phantoms, and dataset checks."""
