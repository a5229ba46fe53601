"""These workloads are the requests with which the service profiles a submission."""
