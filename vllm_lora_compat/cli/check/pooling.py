"""What a pooling server does with the rest of an adapter's folder."""

from pathlib import Path

from vllm_lora_compat.adapter import extras
from vllm_lora_compat.adapter.extras import sentences
from vllm_lora_compat.cli.check import outline, serving


def flags(
    folder: Path,
    saved: extras.Extras,
    base: outline.Base,
    task: str,
    given: serving.Server | None,
    warnings: list[str],
) -> list[str]:
    """Raises the refusal that the server would. vLLM reads a text in parts only for decoders."""
    if saved.pooling.activation:
        sentences.activation_named(saved.pooling.activation)
    config = base.config.get_text_config()
    own = sentences.read_sentences(folder, saved.pooling.modules, config.hidden_size)
    is_decoder = hasattr(config, "num_key_value_heads")
    return list(sentences.WHOLE_TEXTS) if own and own.needs_whole_texts and is_decoder else []
