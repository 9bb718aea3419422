"""Running one dry run on a device, and explaining its errors."""
