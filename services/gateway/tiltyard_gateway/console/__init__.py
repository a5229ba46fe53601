"""The web console: pages rendered on the server, from the same code as the routes."""
