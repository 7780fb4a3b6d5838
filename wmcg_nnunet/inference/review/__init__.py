"""Scores how reliable each predicted mask is, and lists the reasons to distrust it. See docs/review.md."""
