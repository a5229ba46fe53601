"""Planning decides, with no I/O, which deployments run, at what size and on which GPUs."""
