"""The process that does dry runs: its client, protocol, server and cache of results."""
