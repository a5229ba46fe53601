"""The HTTP front: submissions, control, chat and the arena."""
