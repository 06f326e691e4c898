"""Plain values that every other package shares. Nothing here imports anything heavy."""
