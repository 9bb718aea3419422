"""Making the worker run the same functions, with the same values, as the test will."""
