"""This package compares the arms of experiments and canaries on an app's own metrics."""
