"""Any architecture's default processor, around a byte-level tokenizer that has the tokens it names."""

import inspect
import itertools

import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto, video_processing_auto

from tests.support import models

VOCABULARY = 512
_NAMED = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    **{
        f"{name}_token": f"<|{name}|>"
        for name in (
            *("audio", "boi", "eoi", "boa", "eoa", "start_image", "end_image", "audio_bos", "audio_eos"),
            *("image_start", "image_end", "video_start", "video_end", "image_wrapper", "img_line_break"),
            *("slice_start", "slice_end", "image_id_start", "image_id_end", "image_newline", "eof"),
        )
    },
    "context_image_token": "<|image_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_PARTS = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING,
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING,
}


def preprocessor(model_class):
    """With a function from a token's role in the config, such as `image_token`, to its id."""
    tokenizer, config = models.make_tokenizer(), model_class.config_class
    processor, spare = tokenizer, itertools.count(VOCABULARY - 1, -1)
    if config.sub_configs and config in transformers.PROCESSOR_MAPPING:
        tokenizer.add_tokens([*_NAMED.values(), *("\n" * count for count in range(1, 5))])
        tokenizer._set_model_specific_special_tokens(_NAMED)
        tokenizer.chat_template = models.CHAT_TEMPLATE
        named = vars(_build(config, tokenizer)).items()
        tokenizer.add_tokens([str(text) for name, text in named if name.endswith("token") and text], True)
        processor = _build(config, tokenizer)

    def token_id(role):
        text = getattr(processor, role, None) or getattr(tokenizer, role, None)
        return tokenizer.convert_tokens_to_ids(str(text)) if text else next(spare)

    return processor, token_id


def _build(config, tokenizer):
    processor_class = transformers.PROCESSOR_MAPPING[config]
    taken = inspect.signature(processor_class).parameters
    # A family's mixture of experts may be listed only under the dense model's config.
    parts = {
        name: _default(mapping[config if config in mapping else _dense(config)])
        for name, mapping in _PARTS.items()
        if name in taken
    }
    return processor_class(tokenizer=tokenizer, **parts, **_from_config(config(), taken))


def _from_config(default, taken):
    """LLaVA's processors repeat these, to count an image's tokens."""
    if "num_additional_image_tokens" not in taken:
        return {}
    return {
        "patch_size": default.vision_config.patch_size,
        "vision_feature_select_strategy": default.vision_feature_select_strategy,
        "num_additional_image_tokens": int("clip" in default.vision_config.model_type),
    }


def _default(classes):
    return (next(iter(classes.values())) if isinstance(classes, dict) else classes)()


def _dense(config):
    return getattr(transformers, config.__name__.replace("Moe", ""))
