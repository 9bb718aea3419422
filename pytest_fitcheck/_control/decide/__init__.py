"""Turning the results of dry runs into a verdict, and searching for a setting that fits."""
