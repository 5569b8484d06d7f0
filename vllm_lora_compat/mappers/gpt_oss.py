"""gpt-oss, whose attention Tinker names as OpenAI's own code does."""

from vllm_lora_compat.mappers.rules import Mapper

MAPPER = Mapper("gpt-oss", model_types=("gpt_oss",), renames=((r"\.attn\.", ".self_attn."),))
