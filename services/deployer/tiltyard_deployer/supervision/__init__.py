"""Supervision starts each deployment, probes it, and keeps its replicas and adapters as planned."""
