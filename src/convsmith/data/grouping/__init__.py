"""Which images are related, and so must lie in one split."""
