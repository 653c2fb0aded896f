"""Two speech recognisers: wav2letter and deepspeech."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jetfold._bench.models.model import Model, of_parameters


def wav2letter(narrow: int = 250, wide: int = 2000) -> Model:
    letters = 28
    convolutions = [
        nn.Conv1d(1, narrow, 250, stride=160, padding=45),
        nn.Conv1d(narrow, narrow, 48, stride=2, padding=23),
        *[nn.Conv1d(narrow, narrow, 7, padding=3) for _ in range(7)],
        nn.Conv1d(narrow, wide, 32, padding=16),
        nn.Conv1d(wide, wide, 1),
        nn.Conv1d(wide, letters, 1),
    ]
    network = nn.Sequential()
    for convolution in convolutions:
        network.extend([convolution, nn.ReLU(inplace=True)])
    network.append(nn.LogSoftmax(dim=1))
    sound, labels = torch.rand(10, 1, 700), torch.randint(letters, (10, 3))
    return of_parameters(network, lambda: F.nll_loss(network(sound), labels))


def _silence_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """`x` with zeros in the frames past each sample's length."""
    padding = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    for sample, length in enumerate(lengths):
        end = int(length.item())
        padding[sample].narrow(-1, end, x.shape[-1] - end).fill_(True)
    return x.masked_fill(padding, 0)


class _FrameNorm(nn.BatchNorm1d):
    """Batch norm over time and batch together."""

    def __init__(self, features: int) -> None:
        super().__init__(features, track_running_stats=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1)).view(input.shape)


class _Recurrent(nn.Module):
    def __init__(self, inputs: int, hidden: int, normalise: bool) -> None:
        super().__init__()
        self.norm = _FrameNorm(inputs) if normalise else nn.Identity()
        self.lstm = nn.LSTM(inputs, hidden, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed, _ = self.lstm(pack_padded_sequence(self.norm(x), lengths, enforce_sorted=False))
        both, _ = pad_packed_sequence(packed)
        return both.view(*both.shape[:2], 2, -1).sum(2)


class _DeepSpeech(nn.Module):
    def __init__(self, bins: int, channels: int, hidden: int, layers: int, letters: int) -> None:
        super().__init__()
        self.front = nn.ModuleList()
        for convolution in (
            nn.Conv2d(1, channels, (41, 11), stride=(2, 2), padding=(20, 5)),
            nn.Conv2d(channels, channels, (21, 11), stride=(2, 1), padding=(10, 5)),
        ):
            norm = nn.BatchNorm2d(channels, track_running_stats=False)
            self.front.extend([convolution, norm, nn.Hardtanh(0, 20, inplace=True)])
            bins = (bins + 1) // 2
        self.recurrent = nn.ModuleList(
            _Recurrent(hidden if layer else channels * bins, hidden, normalise=layer > 0)
            for layer in range(layers)
        )
        self.head = nn.Sequential(_FrameNorm(hidden), nn.Linear(hidden, letters, bias=False))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        lengths = (lengths.int() + 1) // 2  # only the first convolution strides over time
        for module in self.front:
            x = _silence_padding(module(x), lengths)
        x = x.flatten(1, 2).permute(2, 0, 1).contiguous()
        for layer in self.recurrent:
            x = layer(x, lengths)
        return self.head(x), lengths


def deepspeech(
    shape: Sequence[int],
    channels: int = 32,
    hidden: int = 1024,
    layers: int = 5,
    target_length: int = 10,
) -> Model:
    """Unlike PyTorch's version, this gives CTC what it is defined on.

    That is log-probabilities and labels other than the blank. PyTorch's CTC gradient is wrong on
    anything else, so no correct back end could agree with it.
    """
    batch, _, bins, frames = shape
    letters = 10
    network = _DeepSpeech(bins, channels, hidden, layers, letters)
    spectrograms = torch.rand(shape)
    lengths = frames * (0.8 + 0.1 * torch.rand(batch, device="cpu"))
    targets = torch.randint(1, letters, (batch, target_length))
    target_lengths = torch.full((batch,), target_length, dtype=torch.int32, device="cpu")

    def loss() -> Tensor:
        logits, output_lengths = network(spectrograms, lengths)
        return F.ctc_loss(logits.log_softmax(-1), targets, output_lengths, target_lengths)

    return of_parameters(network, loss)
