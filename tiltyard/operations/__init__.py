"""Work on the bus, the store and the cluster themselves, with the services' own settings."""
