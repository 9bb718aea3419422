"""What every process may import: types, the protocol, and small utilities. It has no torch."""
