"""Each module here serves one page of the console, or a list and its items."""
