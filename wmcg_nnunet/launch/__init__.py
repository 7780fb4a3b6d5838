"""Prepares a dataset, starts one fold or a cross-validation, and reports the folds' states."""
