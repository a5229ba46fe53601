"""This package divides live traffic among submissions, and reports what the app measures of it."""
