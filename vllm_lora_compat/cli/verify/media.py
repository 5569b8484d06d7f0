"""The picture and the sound that probes ask about. The server and PEFT get the very same values."""

import base64
import io
import wave
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat.cli.report import Stop, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_SECONDS = 30  # Whisper-like encoders cut a longer sound, and the server would split it
_FULL_SCALE = 2**15


def picture(path: str | None) -> "Image":
    from PIL import Image

    if not path:
        across = Image.linear_gradient("L")
        return Image.merge("RGB", (across, Image.radial_gradient("L"), across.rotate(90))).resize((224, 224))
    try:
        return Image.open(path).convert("RGB")
    except OSError as error:
        raise Stop(f"--image cannot be read: {first_line(error)}") from None


def png_url(image: "Image") -> str:
    image.save(png := io.BytesIO(), "png")
    return _data_url("image/png", png)


def sound(path: str | None, rate: int) -> Tensor:
    """One channel at the model's rate, rounded to 16 bits."""
    samples = _recording(path, rate) if path else _rising_tone(rate)
    return (samples * _FULL_SCALE).round().clamp(-_FULL_SCALE, _FULL_SCALE - 1) / _FULL_SCALE


def wav_url(samples: Tensor, rate: int) -> str:
    with wave.open(wav := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * _FULL_SCALE).short().numpy().tobytes())
    return _data_url("audio/wav", wav)


def _rising_tone(rate: int) -> Tensor:
    seconds = torch.arange(rate) / rate
    hiss = torch.randn(rate, generator=torch.Generator().manual_seed(0))
    return 0.3 * torch.sin(2 * torch.pi * (200 + 900 * seconds) * seconds) + 0.02 * hiss


def _recording(path: str, rate: int) -> Tensor:
    try:
        import soundfile  # type: ignore[import-untyped]
        from torchaudio.functional import resample  # type: ignore[import-untyped]
    except ImportError as error:
        raise Stop(f"--audio needs the package {error.name}.") from None
    try:
        with soundfile.SoundFile(path) as file:
            if not 0 < file.frames <= MOST_SECONDS * file.samplerate:
                raise Stop(f"--audio must hold a sound of at most {MOST_SECONDS} seconds.")
            channels = torch.from_numpy(file.read(dtype="float32", always_2d=True))
            samples: Tensor = resample(channels.mean(1), file.samplerate, rate)
    except soundfile.SoundFileError as error:
        raise Stop(f"--audio cannot be read: {first_line(error)}") from None
    return samples


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
