"""An architecture's `nn.Module`."""
