"""`optimize` and `freeze`."""
