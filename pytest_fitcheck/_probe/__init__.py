"""Getting dry runs done: the worker process and the cache of its results."""
