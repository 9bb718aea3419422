"""What runs in a worker, which records the steps that marks describe."""
