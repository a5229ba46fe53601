"""These commands need no running services."""
