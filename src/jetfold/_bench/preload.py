"""Imported once by the fork server, so that no cell pays for imports in time or in memory."""

import gc

import torch

import jetfold._bench.worker  # noqa: F401

# This imports Dynamo, as the first `torch.func.grad` would: over a second and 100 MB.
torch.compiler.disable(len)

# The imports leave a full collection due. After a fork it would copy every page, inside a sample.
gc.collect()
