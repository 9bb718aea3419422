"""Dry-running tests' own bodies: pytest runs them in a child process, on virtual cards."""
