"""The sandbox, which keeps a dry run from changing anything outside itself."""
