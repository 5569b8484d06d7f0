"""Adapters made and saved by PEFT itself."""

import dataclasses
import functools
import itertools
import json
import re
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import VOCABULARY, Base, make_tokenizer, scratch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
LANGUAGE = rf".*layers\.\d+\.\w+\.({'|'.join(LINEAR)})"
TOWER = r".*visual\.(blocks\.\d+\.(attn\.(qkv|proj)|mlp\.(fc\d|\w+_proj))|merger\.mlp\.[02])"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_numbers = itertools.count(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    base: Base
    path: Path
    id: int
    as_saved: Path  # what PEFT loads; `path` may be an edited copy
    model_class: str | None = None
    labels: int = 0
    vocabulary: int = 0

    @property
    def name(self):
        return self.path.name

    def untuned(self):
        """The base model as it was loaded for training."""
        torch.manual_seed(0)
        labels = {"num_labels": self.labels, "ignore_mismatched_sizes": True} if self.labels else {}
        model = self.base.load(self.model_class, **labels)
        if self.vocabulary:
            model.resize_token_embeddings(self.vocabulary)
        return model

    @functools.cached_property
    def oracle(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return peft.PeftModel.from_pretrained(self.untuned(), self.as_saved).eval()

    def copy(self):
        number = next(_numbers)
        path = shutil.copytree(self.path, scratch() / f"adapter-{number}")
        return dataclasses.replace(self, path=path, id=number)

    def with_tensors(self, change):
        """`change` takes the saved tensors, and changes them or returns others."""
        copy = self.copy()
        tensors = load_file(self.path / WEIGHTS)
        changed = change(tensors := {key: tensor.clone() for key, tensor in tensors.items()})
        tensors = changed if isinstance(changed, dict) else tensors
        save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, copy.path / WEIGHTS)
        return copy

    def renamed(self, pattern, replacement):
        return self.with_tensors(
            lambda tensors: {re.sub(pattern, replacement, k): v for k, v in tensors.items()}
        )

    def without(self, pattern):
        return self.with_tensors(
            lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)}
        )

    def with_config(self, **fields):
        return self.with_file(
            CONFIG, json.dumps(json.loads((self.path / CONFIG).read_text()) | fields).encode()
        )

    def with_file(self, name, content):
        copy = self.copy()
        (copy.path / name).write_bytes(content)
        return copy


def peft_has(*fields):
    return set(fields) <= {field.name for field in dataclasses.fields(peft.LoraConfig)}


def train(
    base, *, model_class=None, labels=0, vocabulary=0, seed=0, frozen=None, config=None, spread=1, **fields
):
    """Stands in for training, by moving each trainable parameter that `frozen` does not match."""
    if not peft_has(*fields):
        pytest.skip(f"this release's PEFT lacks one of {sorted(fields)}")
    number = next(_numbers)
    path = scratch() / f"adapter-{number}"
    adapter = Adapter(base, path, number, path, model_class, labels, vocabulary)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": LINEAR} | fields)
        model = peft.get_peft_model(adapter.untuned(), config)
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not (frozen and re.search(frozen, name)):
                parameter += spread * (0.15 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
        model.save_pretrained(path)
    if vocabulary > VOCABULARY:
        make_tokenizer(vocabulary).save_pretrained(path)
    return adapter


def train_classifier(base, labels, model_class="LlamaForSequenceClassification", **fields):
    return train(base, model_class=model_class, labels=labels, **{"task_type": "SEQ_CLS"} | fields)
