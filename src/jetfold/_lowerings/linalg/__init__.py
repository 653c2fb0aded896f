"""`torch.linalg` and its older spellings. Matrices lie in the last two axes."""
