"""What every service stands on. Internal: its names may change in any release."""
