"""Turn trained weights into the `model/` folder, and read them back as a module."""
