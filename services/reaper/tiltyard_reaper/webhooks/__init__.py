"""The reaper turns events into notices, keeps them in an outbox, and posts them to receivers."""
