"""These modules replay conversations turn by turn, and count the prefix cache's hits."""
