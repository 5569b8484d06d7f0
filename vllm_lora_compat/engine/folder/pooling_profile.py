"""The part of a profile that a pooling server uses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm_lora_compat.adapter.extras import Extras, sentences
from vllm_lora_compat.adapter.extras.documents import Documents
from vllm_lora_compat.adapter.extras.sentences import Layer, Sentences
from vllm_lora_compat.engine.folder.tokenizers import Found
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings


@dataclass
class Pooling:
    labels: dict[int, str] = field(default_factory=dict)
    activation: Layer | None = None
    sentences: Sentences | None = None
    prompt: str = ""

    def parts(self) -> dict[str, object]:
        """By their names in the log."""
        return {
            "labels": self.labels,
            "activation": self.activation is not None,
            "pooling": self.sentences,
            "default prompt": self.prompt,
        }


def read(
    saved: Extras, documents: Documents, tokens: Found, config: Any, renderer: Any, findings: Findings
) -> Pooling:
    """`config` is the engine's whole configuration. Raises a refusal."""
    profile = Pooling()
    profile.labels, profile.prompt = saved.pooling.labels, saved.pooling.prompt
    profile.activation = (
        sentences.activation_named(saved.pooling.activation) if saved.pooling.activation else None
    )
    own = profile.sentences = sentences.read_sentences(
        documents.folder, saved.pooling.modules, config.model_config.get_hidden_size()
    )
    is_in_parts = config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    if own and is_in_parts and own.needs_whole_texts:
        cause = f"it pools by {', '.join(own.modes)}, and this server may read a text in parts"
        remedy = f"Restart with {' '.join(sentences.WHOLE_TEXTS)}."
        raise AdapterRefused(Code.SIDE_FILE, cause, remedy)
    if not own and (tokens.tokenizer is not None or profile.prompt):
        findings.warnings.append("score and rerank requests get the served tokenizer, and no default prompt")
    return profile
