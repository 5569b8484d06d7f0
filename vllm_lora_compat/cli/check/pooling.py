"""What a pooling server does with the rest of an adapter's folder."""

import json
from pathlib import Path

import transformers

from vllm_lora_compat import settings
from vllm_lora_compat.adapter import extras
from vllm_lora_compat.adapter.extras import encoding, sentences
from vllm_lora_compat.cli.check import outline, serving
from vllm_lora_compat.engine.frontend.folder import pooling_profile
from vllm_lora_compat.refusal import AdapterRefused, Findings


def flags(
    folder: Path,
    saved: extras.Extras,
    base: outline.Base,
    task: str,
    given: serving.Server | None,
    warnings: list[str],
) -> list[str]:
    """Raises the refusal that the server would. vLLM reads a text in parts only for decoders."""
    own, config = saved.pooling, base.config.get_text_config()
    theirs = extras.read_extras(base.folder, Findings())
    try:
        own.load(theirs.pooling, config.hidden_size)
        if own.scored_tokens:
            pooling_profile.check_logits(base.config)
        if own.inputs:
            source = encoding.template_of(own.inputs, saved.templates or theirs.templates)
            pooling_profile.check_template(own.inputs, source)
    except AdapterRefused as refusal:
        if settings.mode() != "partial":
            raise
        warnings.append(f"left out its labels, pooling and prompts: {refusal.cause}")
        return []
    if name := own.other_similarity(theirs.pooling):
        warnings.append(
            f"Score and rerank requests get 400: {sentences.SETTINGS} compares vectors by {name}."
        )
    if own.inputs:
        warnings += (
            f"Requests with {medium} get 400: {own.inputs.file} has processing_kwargs for it."
            for medium in own.inputs.media
        )
    if own.scored_tokens and given is None:
        vocabulary = transformers.AutoTokenizer.from_pretrained(
            base.folder, trust_remote_code=base.trust_remote_code
        ).get_vocab()
        return [
            "--hf-overrides",
            json.dumps(own.overrides(vocabulary, (base.config.architectures or [""])[0])),
        ]
    is_decoder = hasattr(config, "num_key_value_heads")
    return list(sentences.WHOLE_TEXTS) if own.modules and own.modules.needs_whole_texts and is_decoder else []
