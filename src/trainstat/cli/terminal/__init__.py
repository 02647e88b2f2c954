"""The terminal view of `trainstat status`. Nothing else imports it, or rich."""
