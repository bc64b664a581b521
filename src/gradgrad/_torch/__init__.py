"""Every use of a private PyTorch name, so that a new release breaks one folder."""
