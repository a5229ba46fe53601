"""An operator runs these commands, most of them directly on the bus and the store."""
