"""Running a test's own body on virtual cards: measuring it, and doing without real values."""
