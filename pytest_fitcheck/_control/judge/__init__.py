"""The judge: it turns recordings into a result, or says which other one it needs. It has no I/O."""
