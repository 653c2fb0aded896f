"""From a scheduled graph to code: Python that calls PyTorch, or Inductor."""
