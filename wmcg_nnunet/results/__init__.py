"""What training stores: model and fold directories, splits, checkpoints and their provenance."""
