"""`wmcg benchmark`: times this package and its baselines side by side."""
