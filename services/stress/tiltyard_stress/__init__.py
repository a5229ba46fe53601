"""Checks that a deployment answers, and measures how fast."""
