"""What runs in the user's pytest or shell: options, hooks, fixtures, commands and reports."""
