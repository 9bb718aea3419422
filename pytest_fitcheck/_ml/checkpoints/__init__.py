"""Reading what a model's folder or Hub repository says about it, without its weights."""
