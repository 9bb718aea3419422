"""Rendering the record of a run for the terminal, and as Markdown, HTML, JSON and YAML."""
