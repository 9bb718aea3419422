"""What any process with torch uses: building models, running steps and following tensors."""
