"""What a folder says of a pooling model's answers: its labels, activation, modules and prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_lora_compat.adapter.extras import sentences, text
from vllm_lora_compat.adapter.extras.documents import Documents, value_of

FILE_PATTERNS = ("*_Dense/*",)
_ACTIVATIONS = {
    "multi_label_classification": "Sigmoid",
    "regression": "Identity",
    "single_label_classification": "Softmax",
}


@dataclass
class SavedPooling:
    labels: dict[int, str] = field(default_factory=dict)
    activation: str = ""  # of a classifier: the name of a torch module
    modules: list[Any] = field(default_factory=list)  # sentence-transformers' modules.json
    prompt: str = ""

    @property
    def is_pooled(self) -> bool:
        return "Pooling" in sentences.kinds_of(self.modules)


def read(documents: Documents) -> SavedPooling:
    config, library = documents.fields("config.json"), documents.fields(sentences.SETTINGS)
    labels = value_of(config, "id2label", dict).items()
    problem = value_of(config, "problem_type", str) or value_of(
        text.swift_args(documents), "problem_type", str
    )
    activation = (
        value_of(library, "activation_fn", str)
        or value_of(value_of(config, "sentence_transformers", dict), "activation_fn", str)
        or value_of(config, "sbert_ce_default_activation_function", str)
    )
    prompts = value_of(library, "prompts", dict)
    return SavedPooling(
        {int(index): str(label) for index, label in labels if index.isdecimal() and len(index) < 10},
        activation or _ACTIVATIONS.get(problem, ""),
        listed if isinstance(listed := documents.read("modules.json"), list) else [],
        value_of(prompts, value_of(library, "default_prompt_name", str), str),
    )


def differences(own: SavedPooling, base: SavedPooling) -> Iterator[tuple[str, str]]:
    if own.labels and own.labels != base.labels:
        yield "list of labels", "Look each label up by the index of its score."
    if own.activation and own.activation != base.activation:
        yield "classifier activation", "Ask for the scores without an activation, and apply it yourself."
    if own.modules and not sentences.are_alike(own.modules, base.modules):
        yield "sentence-transformers pooling", "Merge the adapter and serve that."
    if own.prompt:
        yield "default prompt", "Put it before each text."
