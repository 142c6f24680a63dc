"""Times whole models after fusewise.patch, against eager PyTorch, Liger and torch.compile."""
