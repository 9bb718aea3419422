"""Run real model code on the meta device, allocating as the target device would."""
