"""This package computes the reference: what the original model predicts on some chat text."""

DEFAULT_TOKENS = 4096
