"""The `stress` and `profile` commands load any OpenAI-compatible server with these modules."""
