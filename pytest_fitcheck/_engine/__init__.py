"""Building models and running them, for real or in simulation."""
