"""Scores a policy on evaluation sets, with pass@k and confidence intervals."""
