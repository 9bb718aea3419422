"""Gates, lanes and the lock file of recorded peaks."""
