"""The classes of pytest hooks, one for each feature. ``activation.py`` registers them."""
