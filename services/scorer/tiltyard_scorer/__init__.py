"""Scores safety from sampled replies, and rates models from battles."""
