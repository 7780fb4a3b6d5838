"""`wmcg audit`: ranks the training labels that disagree with the held-out masks of a cross-validation."""
