"""The virtual GPU: a CUDA runtime that launches nothing, and dry runs on top of it."""
