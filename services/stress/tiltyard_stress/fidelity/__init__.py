"""This package compares a deployed engine with the reference that the quantizer stored."""
