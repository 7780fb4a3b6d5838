"""Checks and times the package on this machine."""
