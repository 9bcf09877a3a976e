"""Five trained models of different families, each with real inputs to tune on and others unseen.

They were chosen before any was measured. The photographs come with scikit-image, and the speech
with Debian's `pocketsphinx-testdata`; `MLIRPIPE_SPEECH` names another folder of 16 kHz WAV files.
"""

import importlib.util
import os
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pretrained
import torch
import transformers as hf

TUNED_CALLS, UNSEEN_CALLS = 9, 8
TOKENS, PIXELS, SAMPLES = 128, 224, 32000
_PHOTOS = (
    ("astronaut.png", "coffee.png", "rocket.jpg", "ihc.png", "camera.png"),
    ("chelsea.png", "motorcycle_left.png", "coins.png", "hubble_deep_field.jpg"),
)
"""To tune on, and unseen."""
_SPEECH = "/usr/share/pocketsphinx/test/data/librivox"

Calls = list[tuple[torch.Tensor]]


class Subject(NamedTuple):
    model: torch.nn.Module
    workload: Calls
    unseen: Calls


class FirstOutput(torch.nn.Module):
    """A classifier's or a language model's logits, or an encoder's last hidden state."""

    def __init__(self, kind: type, name: str) -> None:
        super().__init__()
        self.model = kind.from_pretrained(name, dtype=torch.float32)
        self.model.config.use_cache = False
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.model(x)[0],)


def _of_text(kind: type, name: str) -> Subject:
    tokenizer, sentences = hf.AutoTokenizer.from_pretrained(name), pretrained.sentences(400)
    texts = [" ".join(sentences[20 * n : 20 * n + 20]) for n in range(TUNED_CALLS + UNSEEN_CALLS)]
    ids = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    calls = [(row.clone(),) for row in ids.split(1)]
    return Subject(FirstOutput(kind, name), calls[:TUNED_CALLS], calls[TUNED_CALLS:])


def _of_images(name: str, mean: tuple[float, ...], deviation: tuple[float, ...]) -> Subject:
    from PIL import Image

    if not (package := importlib.util.find_spec("skimage")):
        raise SystemExit("the photographs come with scikit-image: install it")
    folder = Path(package.origin).with_name("data")

    def crops(file: str) -> Calls:
        """The middle of the whole photograph, and a closer view of its upper left."""
        photo = Image.open(folder / file).convert("RGB")
        side = min(photo.size)
        left, top = ((size - side) // 2 for size in photo.size)
        boxes = (left, top, left + side, top + side), (0, 0, side * 3 // 4, side * 3 // 4)
        views = (np.array(photo.resize((PIXELS, PIXELS), box=box)) for box in boxes)
        scaled = (
            (torch.from_numpy(view) / 255 - torch.tensor(mean)) / torch.tensor(deviation)
            for view in views
        )
        return [(view.permute(2, 0, 1)[None].contiguous(),) for view in scaled]

    tuned, unseen = ([call for file in files for call in crops(file)] for files in _PHOTOS)
    return Subject(
        FirstOutput(hf.AutoModelForImageClassification, name), tuned[:TUNED_CALLS], unseen
    )


def _of_speech(name: str) -> Subject:
    files = sorted(Path(os.environ.get("MLIRPIPE_SPEECH", _SPEECH)).glob("*.wav"))
    if not files:
        raise SystemExit("no speech: install pocketsphinx-testdata, or set MLIRPIPE_SPEECH")
    parts = []
    for file in files:
        with wave.open(str(file)) as sound:
            parts.append(np.frombuffer(sound.readframes(sound.getnframes()), np.int16))
    clips = torch.from_numpy(np.concatenate(parts)).float().unfold(0, SAMPLES, SAMPLES)
    calls = [(((clip - clip.mean()) / clip.std())[None],) for clip in clips]
    half = len(calls) // 2
    return Subject(FirstOutput(hf.AutoModelForCTC, name), calls[:half], calls[half:])


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "resnet50": lambda: _of_images(
        "microsoft/resnet-50", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    ),
    "bert": lambda: _of_text(hf.AutoModel, pretrained.BERT),
    "gpt2": lambda: _of_text(hf.AutoModelForCausalLM, "openai-community/gpt2"),
    "vit": lambda: _of_images("google/vit-base-patch16-224", (0.5,) * 3, (0.5,) * 3),
    "wav2vec2": lambda: _of_speech("facebook/wav2vec2-base-960h"),
}
"""The tuner was developed on the first three."""
