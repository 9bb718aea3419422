"""What runs in a sandbox: the patches of each Python process, and the supervisor's C."""
