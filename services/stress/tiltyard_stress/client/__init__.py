"""The load client sends the requests that the commands and the service time."""
