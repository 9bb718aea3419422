"""A model of torch's CUDA allocator, which turns a trace of allocations into a need."""
