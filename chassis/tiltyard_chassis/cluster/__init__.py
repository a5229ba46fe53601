"""Where engines run: processes of this machine, or KServe."""

from tiltyard_chassis.cluster.base import Cluster, Deployment, Observed

__all__ = ["Cluster", "Deployment", "Observed"]
