"""One module for each family of commands. Each imports its heavy needs only when it runs."""
