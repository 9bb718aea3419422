"""A model of torch's CUDA allocator, which turns a trace into the memory that it needs."""
