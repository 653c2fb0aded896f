"""DETR (Carion et al., 2020): a detector whose loss solves an assignment problem in SciPy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jetfold._bench.models.model import Model, of_parameters
from jetfold._bench.models.resnet import RESNET50_DEPTHS, trunk

NO_OBJECT = 91
L1_WEIGHT, OVERLAP_WEIGHT = 5, 2

# From a matrix of costs to the rows and the columns that are matched.
_Solver: TypeAlias = Callable[[Tensor], tuple[Sequence[int], Sequence[int]]]


class _Target(NamedTuple):
    labels: Tensor
    boxes: Tensor


class _Detector(nn.Module):
    def __init__(
        self, width: int, depths: Sequence[int], hidden: int, layers: int, queries: int
    ) -> None:
        super().__init__()
        self.features, channels = trunk(depths, width, bottleneck=True)
        self.reduce = nn.Conv2d(channels, hidden, 1)
        encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(hidden, 8, 8 * hidden),
            layers,
            nn.LayerNorm(hidden),
            enable_nested_tensor=False,  # the default only warns, for sequence-first layers
        )
        self.transformer = nn.Transformer(
            hidden, 8, layers, layers, 8 * hidden, custom_encoder=encoder
        )
        self.classify = nn.Linear(hidden, NO_OBJECT + 1)
        self.locate = nn.Linear(hidden, 4)
        self.queries = nn.Parameter(torch.rand(queries, hidden))
        self.rows = nn.Parameter(torch.rand(50, hidden // 2))
        self.columns = nn.Parameter(torch.rand(50, hidden // 2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.reduce(self.features(images))
        batch, _, height, width = features.shape
        across = self.columns[None, :width].repeat(height, 1, 1)
        down = self.rows[:height, None].repeat(1, width, 1)
        positions = torch.cat([across, down], -1).flatten(0, 1)[:, None]
        tokens = positions + 0.1 * features.flatten(2).permute(2, 0, 1)
        queries = self.queries[:, None].expand(-1, batch, -1)
        decoded = self.transformer(tokens, queries).transpose(0, 1)
        return self.classify(decoded), self.locate(decoded).sigmoid()


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The low and high corners of boxes given as centre and size."""
    x, y, width, height = boxes.unbind(-1)
    low = torch.stack([x - width / 2, y - height / 2], -1)
    high = torch.stack([x + width / 2, y + height / 2], -1)
    assert (high >= low).all(), "a box has a negative size"
    return low, high


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """For all pairs of boxes: intersection / union - (hull - union) / hull."""
    low1, high1 = _corners(first[:, None])
    low2, high2 = _corners(second)

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = (high - low).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    intersection = area(torch.max(low1, low2), torch.min(high1, high2))
    union = area(low1, high1) + area(low2, high2) - intersection
    hull = area(torch.min(low1, low2), torch.max(high1, high2))
    return intersection / union - (hull - union) / hull


def _assignment_solver() -> _Solver:
    try:
        from scipy.optimize import linear_sum_assignment
    except ImportError:
        return _needs_scipy
    solver: _Solver = linear_sum_assignment
    return solver


def _needs_scipy(cost: Tensor) -> NoReturn:
    raise ImportError("detr needs SciPy: install it, or jetfold's extra 'bench'")


class _SetLoss:
    """Matches each target box with one query, and scores the pairs."""

    def __init__(self, targets: Sequence[_Target]) -> None:
        self.counts = [len(target.labels) for target in targets]
        self.labels = torch.cat([target.labels for target in targets])
        self.boxes = torch.cat([target.boxes for target in targets])
        self.class_weights = torch.ones(NO_OBJECT + 1)
        self.class_weights[NO_OBJECT] = 0.1
        self.solve = _assignment_solver()

    @torch.no_grad()
    def match(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
        """The image, the query and the target of each matched pair."""
        flat = boxes.flatten(0, 1)
        cost = (
            L1_WEIGHT * torch.cdist(flat, self.boxes, p=1)
            - OVERLAP_WEIGHT * generalised_iou(flat, self.boxes)
            - logits.flatten(0, 1).softmax(-1)[:, self.labels]
        )
        pairs = []
        for image, block in enumerate(cost.view(*boxes.shape[:2], -1).cpu().split(self.counts, -1)):
            offset = sum(self.counts[:image])
            for query, target in zip(*self.solve(block[image]), strict=True):
                pairs.append((image, int(query), offset + int(target)))
        return torch.tensor(pairs, device=boxes.device).unbind(1)

    @torch.no_grad()
    def log(self, logits: Tensor, matched: Tensor, labels: Tensor) -> None:
        """The figures that DETR's training prints. They cost time and do not enter the loss."""
        self.top1_error = 1 - (matched.topk(1).indices[:, 0] == labels).float().mean()
        found = (logits.argmax(-1) != NO_OBJECT).sum(1)
        wanted = torch.tensor(self.counts, device=logits.device)
        self.cardinality_error = (found - wanted).abs().float().mean()

    def __call__(self, logits: Tensor, boxes: Tensor) -> Tensor:
        image, query, target = self.match(logits, boxes)
        labels = self.labels[target]
        self.log(logits, logits[image, query], labels)

        classes = torch.full(logits.shape[:2], NO_OBJECT, device=logits.device)
        classes[image, query] = labels
        entropy = F.cross_entropy(logits.transpose(1, 2), classes, self.class_weights)

        count = torch.tensor(self.counts, device=logits.device).sum().clamp(min=1).item()
        got, wanted = boxes[image, query], self.boxes[target]
        distance = F.l1_loss(got, wanted, reduction="sum")
        overlap = (1 - generalised_iou(got, wanted).diag()).sum()
        return entropy + (L1_WEIGHT * distance + OVERLAP_WEIGHT * overlap) / count


def detr(
    shape: Sequence[int],
    width: int = 64,
    depths: Sequence[int] = RESNET50_DEPTHS,
    hidden: int = 256,
    layers: int = 6,
    queries: int = 100,
) -> Model:
    network = _Detector(width, depths, hidden, layers, queries)
    images = torch.rand(shape)
    loss = _SetLoss(
        [
            _Target(torch.randint(5, 10, (n,)), torch.randint(100, 800, (n, 4)).to(images.dtype))
            for n in torch.randint(5, 10, shape[:1]).tolist()
        ]
    )
    return of_parameters(network, lambda: loss(*network(images)))
