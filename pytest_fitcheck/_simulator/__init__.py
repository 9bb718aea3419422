"""Running real model code on the meta device as another device would run it."""
