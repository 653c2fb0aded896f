"""Two attention models: a causal language model on stock layers, and attention written by hand."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jetfold._bench.models.model import Model, of_parameters


def _sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).view(length, 1, width)


class _LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Buffer(_sinusoids(5000, width))
        self.dropout = nn.Dropout(0.5)
        layer = nn.TransformerEncoderLayer(width, heads, hidden, dropout=0.5)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.decode = nn.Linear(width, vocabulary)
        self.mask: Tensor | None = None
        for weight in (self.embed.weight, self.decode.weight):
            nn.init.uniform_(weight, -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        length = len(tokens)
        if self.mask is None:  # made inside the first transform, which it outlives
            self.mask = torch.full((length, length), -math.inf, device=tokens.device).triu(1)
        x = self.embed(tokens) * math.sqrt(self.embed.embedding_dim) + self.positions[:length]
        return F.log_softmax(self.decode(self.encoder(self.dropout(x), self.mask)), -1)


def transformer(
    shape: Sequence[int], width: int = 720, heads: int = 12, hidden: int = 2048
) -> Model:
    """The layers are sequence-first, so `shape` is (length, batch)."""
    vocabulary = 50
    network = _LanguageModel(vocabulary, width, heads, hidden).eval()
    tokens = torch.randint(vocabulary, (shape[0], shape[1] + 1))

    def loss() -> Tensor:
        return F.nll_loss(network(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return of_parameters(network, loss)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, batch: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.extra_row = torch.rand(1, batch * heads, width // heads)

    def forward(self, queries: Tensor, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        _, lanes, size = self.extra_row.shape
        query = self.query(queries).reshape(-1, lanes, size).transpose(0, 1) * size**-0.5
        key, value = (
            torch.cat([project(memory).reshape(-1, lanes, size), self.extra_row]).transpose(0, 1)
            for project in (self.key, self.value)
        )
        scores = query @ key.transpose(1, 2)
        scores.masked_fill_(F.pad(mask, (0, 1)), -1e8)
        weights = F.dropout(scores.softmax(-1), 0.0, self.training)
        return self.out((weights @ value).transpose(0, 1).reshape(queries.shape)), weights


def multiheadattn() -> Model:
    width, heads, batch = 10, 5, 64
    network = _Attention(width, heads, batch)
    queries, memory = torch.rand(6, batch, width), torch.rand(10, batch, width)
    mask = torch.stack([torch.rand(6, 10) < 0.5] * (batch * heads))

    def total() -> Tensor:
        output, weights = network(queries, memory, mask)
        return torch.add(output.sum(), weights.sum())

    return of_parameters(network, total)
