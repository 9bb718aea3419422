"""Making a batch for a model, and running its inference, generation or training step."""
