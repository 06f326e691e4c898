"""What `import convsmith` offers. The command line is a thin layer over it."""
