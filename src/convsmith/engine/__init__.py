"""The plan (find, tune, finish), the loop that carries it out, and the delivery of the winner."""
