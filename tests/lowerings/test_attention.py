import pytest
import torch
import torch.nn.functional as F
from oracles import check_operation, randn
from torch import nn
from torch.testing import assert_close

import jetfold

attend = F.scaled_dot_product_attention
MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()
USUAL = (2, 2, 3, 2), (2, 2, 4, 2), (2, 2, 4, 2)
CASES = {
    "plain": (attend, *USUAL),
    "causal": (lambda *xs: attend(*xs, is_causal=True, scale=0.4), *USUAL),
    "a hidden row": (lambda *xs: attend(*xs, MASK), *USUAL),
    "a learnt mask": (attend, *USUAL, (2, 1, 3, 4)),
    "a mask of keys": (lambda *xs: attend(*xs, MASK[::2].view(2, 1, 1, 4)), *USUAL),
    "grouped": (lambda *xs: attend(*xs, enable_gqa=True), (1, 4, 3, 2), (1, 2, 4, 2), (1, 2, 4, 2)),
    "three axes": (attend, (2, 3, 2), (2, 4, 2), (2, 4, 5)),
    "shared keys": (attend, (2, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2)),
    "strided": (lambda x: attend(x.mT, x.mT, x.mT), (1, 2, 3, 4)),
    "permuted": (lambda x: attend(*[x.permute(2, 1, 0, 3)] * 3).mT.sum(-1), (3, 2, 2, 4)),
    "broadcast": (lambda q, k: attend(q.expand(2, 2, 3, 2), k, k), (1, 1, 1, 2), USUAL[1]),
}


@pytest.mark.parametrize("name", CASES)
def test_every_order(name):
    f, *shapes = CASES[name]
    check_operation(lambda *xs: f(*xs).sin(), *(randn(*shape) for shape in shapes), tolerance=1e-4)


def seeded(f):
    def call(*args):
        torch.manual_seed(3)
        return f(*args)

    return call


def assert_same_gradient(f, x):
    loss = lambda x: f(x).sin().sum()
    expected = seeded(torch.func.grad_and_value(loss))(x)
    after = torch.rand(1)
    assert_close(seeded(jetfold.grad_and_value(loss))(x), expected)
    assert torch.rand(1) == after


def test_dropout_follows_pytorchs_stream():
    assert_same_gradient(
        lambda x: attend(x, x, x, dropout_p=0.4, is_causal=True), randn(2, 2, 5, 3)
    )


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_transformer(batch_first, training):
    model = nn.Transformer(4, 2, 1, 1, 6, batch_first=batch_first).double().train(training)
    padding, causal = MASK[::2].repeat(2, 1), torch.ones(4, 4).triu(1).bool()
    f = lambda x: model(x, x, tgt_mask=causal, src_key_padding_mask=padding)
    assert_same_gradient(f, randn(4, 4, 4))


def test_multi_head_attention_with_its_weights():
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True).double()
    check_operation(lambda q, k: layer(q, k, k), randn(3, 2, 4), randn(2, 2, 4), order=2)


def test_an_encoder_in_evaluation_maps_over_padding_masks():
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).double().eval(), randn(2, 4, 4)
    padding = torch.arange(4) >= torch.tensor([[2], [3]])
    f = lambda x, padding: encoder(x[None], src_key_padding_mask=padding[None])[0]
    assert_close(jetfold.vmap(f)(x, padding), encoder(x, src_key_padding_mask=padding))


def test_an_encoders_mask_needs_no_value():
    """The stock encoder compares its mask with the causal one, in Python."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, dtype=torch.float64)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    x, causal = randn(3, 2, 4), nn.Transformer.generate_square_subsequent_mask(3).double()
    masks = torch.stack([causal, randn(3, 3)])
    expected = torch.stack([encoder(x, mask) for mask in masks])
    assert_close(jetfold.vmap(lambda mask: encoder(x, mask))(masks), expected)
    assert_close(jetfold.make_fx(encoder)(x, causal)(x, masks[1]), expected[1])
