"""From the user's files to a decoded, audited and split data set."""
