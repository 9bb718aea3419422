"""Following what torch allocates, and in which phase and module."""
