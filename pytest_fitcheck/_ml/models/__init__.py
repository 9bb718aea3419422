"""Building a workload's model: its config, precision, adapters and shards."""
