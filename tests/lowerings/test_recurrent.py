import functools

import pytest
import torch
from oracles import check_operation, randn
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import jetfold

LAYERS = {
    "tanh": functools.partial(nn.RNN, num_layers=2),
    "relu": functools.partial(nn.RNN, nonlinearity="relu", bias=False, batch_first=True),
    "gru": functools.partial(nn.GRU, bidirectional=True),
    "lstm": functools.partial(nn.LSTM, bidirectional=True, batch_first=True),
    "projected": functools.partial(nn.LSTM, proj_size=2),
}


def with_weights(module):
    """A function of the module's weights and arguments, and the weights."""
    names, weights = zip(*module.double().named_parameters(), strict=True)
    call = lambda ws, *args: jetfold.functional_call(
        module, dict(zip(names, ws, strict=True)), args
    )
    return call, [w.detach() for w in weights]


def first_state(layer, batch):
    rows = layer.num_layers * (1 + layer.bidirectional)
    hidden = randn(rows, batch, layer.proj_size or layer.hidden_size)
    return [hidden, randn(rows, batch, layer.hidden_size)][: 1 + isinstance(layer, nn.LSTM)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, packed):
    layer = LAYERS[name](2, 3)
    (call, weights), start = with_weights(layer), first_state(layer, 3)

    def f(x, hidden, across):
        state = (hidden, start[1]) if len(start) == 2 else hidden
        if packed:
            x = pack_padded_sequence(x, [1, 3, 2], layer.batch_first, enforce_sorted=False)
        y, last = call([weights[0], across, *weights[2:]], x, state)
        return pad_packed_sequence(y, layer.batch_first, 0.5, 4)[0] if packed else y, last

    check_operation(f, randn(3, 3, 2), start[0], weights[1], order=2)


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells(cell):
    call, weights = with_weights(cell(2, 3))
    f = lambda x, *ws: call(ws, x, call(ws, x))
    check_operation(f, randn(2, 2), *weights, order=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_weight_gradients_with_dropout_between_layers(kind, dtype):
    layer = kind(3, 8, 2, dropout=0.5, bidirectional=True, batch_first=True, dtype=dtype)
    x, weights = torch.randn(2, 6, 3, dtype=dtype), dict(layer.named_parameters())
    loss = lambda weights: jetfold.functional_call(layer, weights, x)[0].sin().sum()
    torch.manual_seed(1)
    expected = torch.autograd.grad(loss(weights), list(weights.values()))
    torch.manual_seed(1)
    assert_close(tuple(jetfold.grad(loss)(weights).values()), expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_all_steps_share_one_product_for_a_weights_gradient(batch):
    w, start = randn(8, 8) / 3, randn(batch, 8)

    def loss(w):
        return functools.reduce(lambda h, _: (h @ w).tanh(), range(10), start).sum()

    assert_close(jetfold.grad(loss)(w), torch.autograd.functional.vjp(loss, w)[1])
    with torch.profiler.profile() as profile:
        jetfold.grad(loss)(w)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::mm"] == 10 + 9 + 1
    assert counts.get("aten::add", 0) + counts.get("aten::addcmul", 0) <= 10


@pytest.mark.parametrize("lengths", [[2, 3], [4, 1], [2, 0], [2]])
def test_bad_lengths_raise(lengths):
    with pytest.raises(RuntimeError):
        jetfold.grad(lambda x: pack_padded_sequence(x, lengths).data.sum())(randn(3, 2, 2))
