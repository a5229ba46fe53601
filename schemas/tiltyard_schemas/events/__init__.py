"""The payloads, a module for each owner. Importing `tiltyard_schemas` registers them all."""
