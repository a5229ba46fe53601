"""Retires submissions, deletes what the state does not want, and publishes records."""
