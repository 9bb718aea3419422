"""How many samples a dataset file holds, and how long they are."""

from .summary import DatasetProfile, profile_file

__all__ = ["DatasetProfile", "profile_file"]
