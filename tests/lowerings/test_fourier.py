"""Fourier transforms against finite differences."""

import pytest
import torch
from oracles import check_operation, randn
from torch import fft
from torch.testing import assert_close

import jetfold

pytestmark = pytest.mark.filterwarnings("error::jetfold.FallbackWarning", "ignore:A window")
WINDOW = torch.hann_window(6, dtype=torch.float64) + 0.1


def stft(x, window=WINDOW, **options):
    return torch.stft(x, 8, 3, 6, window, return_complex=True, **options)


REAL = {
    "fft": lambda x: fft.fft(x, 7, norm="ortho"),
    "rfft_even": lambda x: fft.rfft(x, dim=0),
    "rfft_odd": lambda x: fft.rfft(x, norm="forward"),
    "rfftn": lambda x: fft.rfftn(x, dim=(1, 0)),
    "ihfft2": fft.ihfft2,
    "derivative": lambda x: fft.irfft(fft.rfft(x) * 1j * fft.rfftfreq(5, dtype=x.dtype), 5),
    "stft": lambda x: stft(x.flatten()),
    "stft_two_sided": lambda x: stft(x.view(2, 10), None, onesided=False, normalized=True),
    "stft_window": lambda x: stft(x.flatten(), x.flatten()[:6], center=False),
    "stft_aligned": lambda x: stft(x.flatten(), center=False, align_to_window=True),
}
COMPLEX = {
    "ifft2": fft.ifft2,
    "irfft_even": fft.irfft,
    "irfft_odd": lambda z: fft.irfft(z, 5, dim=0, norm="ortho"),
    "irfft2": fft.irfft2,
    "hfft": fft.hfft,
    "stft": lambda z: stft(z.flatten(), center=False),
    "istft": lambda z: torch.istft(z.T, 8, 3, 6, WINDOW, length=11),
    "istft_complex": lambda z: torch.istft(z, 4, 2, normalized=True, return_complex=True),
    "istft_two_sided": lambda z: torch.istft(z[None], 4, 1, center=False),
}


@pytest.mark.parametrize("name", REAL)
def test_real_signals(name):
    check_operation(lambda x: REAL[name](x) ** 2, randn(4, 5), order=2)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_signals(name):
    z = torch.randn(4, 5, dtype=torch.complex128)
    check_operation(lambda z: COMPLEX[name](z) ** 2, z, order=2)


def test_parseval_gives_the_identity_hessian():
    energy = lambda x: torch.view_as_real(fft.fft2(x.view(2, 3), norm="ortho")).square().sum() / 2
    assert_close(jetfold.hessian(energy)(torch.randn(6)), torch.eye(6))


def test_istft_refuses_a_window_with_gaps():
    z = torch.randn(2, 5, 4, dtype=torch.complex64)
    with pytest.raises(RuntimeError, match="overlap add"):
        jetfold.vmap(lambda z: torch.istft(z, 8, 4, window=torch.zeros(8)))(z)


def test_meta_device():
    x = torch.empty(3, 8, device="meta")
    assert jetfold.vmap(jetfold.jacrev(lambda x: fft.irfft(fft.rfft(x))))(x).shape == (3, 8, 8)
