"""Repairs keys for the engine's own parser, which trainers with a loader of their own still use."""

from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.mappers.trainer_prefixes import PEFT_PREFIX, clean_key


def parse_name(original: Function) -> Function:
    def parse(name: str, *args: object, **kwargs: object) -> object:
        cleaned, removed = clean_key(name)
        plain = cleaned.replace(".default.", ".").removesuffix(".default")
        return original(PEFT_PREFIX + plain if removed or plain != cleaned else name, *args, **kwargs)

    return parse
