"""A stored run in; a summary, a page and figures out."""
