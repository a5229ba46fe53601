"""A small inference server with the part of vLLM's HTTP API that Tiltyard uses."""
