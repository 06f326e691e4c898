"""Train one candidate and score it."""
