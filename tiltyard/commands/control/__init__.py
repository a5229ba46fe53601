"""These commands change what serves, and what is kept."""
