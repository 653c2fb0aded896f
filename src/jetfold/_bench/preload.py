"""Imported once by the fork server, so that no cell pays for imports in time or in memory."""

import torch

import jetfold._bench.worker  # noqa: F401

# This imports Dynamo, as the first `torch.func.grad` would: over a second and 100 MB.
torch.compiler.disable(len)
