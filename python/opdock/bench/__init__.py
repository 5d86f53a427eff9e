"""Times PyTorch programs on an opdock device and on PyTorch's own: `python -m opdock.bench`."""
