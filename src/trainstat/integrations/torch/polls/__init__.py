"""What is read about once a second, and the sampling of a device."""
