"""Keeps an engine running for each wanted deployment."""
