"""Run tasks in long-lived processes, here or on a Ray cluster."""
