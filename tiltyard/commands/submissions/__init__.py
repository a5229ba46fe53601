"""These commands submit models, and read and compare their results."""
