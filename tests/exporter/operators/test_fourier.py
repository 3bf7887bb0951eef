"""Fourier transforms and spectrograms, against eager PyTorch."""

import pytest
import torch
from export_kit import check_export, module

fft = torch.fft


def noise(*sizes):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))


def transforms(self, x):
    z = fft.fft(x, norm="forward")
    return (
        *(z, fft.ifft(z, 5), fft.rfft2(x, norm="ortho"), fft.ihfft(x, 8, 1), fft.hfft(z, 9)),
        *(
            fft.irfft2(z, x.shape[-2:]),
            fft.ifftn(z, (3, -1), (2, 1)),
            fft.ifftshift(fft.fftshift(z), 1),
        ),
        *(fft.fftfreq(x.shape[-1], 0.5), fft.rfftfreq(x.shape[1])),
    )


@pytest.mark.parametrize("opset", [13, 17, 20])
@pytest.mark.parametrize("dynamic", [False, True])
def test_transforms(opset, dynamic):
    runs = [(noise(2, *sizes),) for sizes in [(4, 7), (5, 16), (1, 1)][: 3 if dynamic else 1]]
    axes = ({1: "h", 2: "w"},) if dynamic else None
    check_export(module(transforms), *runs, dynamic_shapes=axes, opset_version=opset)


@pytest.mark.parametrize("length", [400, 1024, 16000])
def test_long_transforms_keep_their_digits(length):
    model = module(lambda self, x: fft.rfft(x, norm="ortho"))
    check_export(model, (noise(2, length),), rtol=0, atol=1e-5)


@pytest.mark.parametrize("length", [7, 8, 600])
def test_an_empty_batch_gives_an_empty_result(length):
    model = module(lambda self, x: fft.irfft(fft.rfft(x), length))
    program = check_export(model, (noise(2, length),), dynamic_shapes=({0: "batch"},))
    assert program(noise(0, length))[0].shape == (0, length)


@pytest.mark.parametrize("length", [6, 8, 600])
def test_real_bins_have_the_angle_of_a_real_number(length):
    model = module(lambda self, x: fft.rfft(x).angle()[:, [0, -1]])
    check_export(model, (noise(16, length),))


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16},
        {"n_fft": 15, "hop_length": 4, "normalized": True},
        {"n_fft": 20, "hop_length": 7, "onesided": False},
        {"n_fft": 12, "hop_length": 5, "center": False},
    ],
)
def test_spectrogram_and_back_at_any_length(options):
    def forward(self, x):
        settings = options | {"win_length": 12, "window": self.window}
        z = torch.stft(x, **settings, return_complex=True)
        return z, torch.istft(z, **settings), z.istft(**settings, length=x.shape[-1])

    runs = [(noise(*sizes),) for sizes in [(2, 40), (1, 57), (3, 21)]]
    model = module(forward, window=torch.hamming_window(12))
    check_export(model, *runs, dynamic_shapes=({0: "batch", 1: "samples"},), atol=1e-4)
