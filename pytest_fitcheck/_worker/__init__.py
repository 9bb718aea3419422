"""What runs only in the worker process."""
