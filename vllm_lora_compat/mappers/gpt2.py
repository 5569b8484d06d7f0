"""GPT-2, whose Conv1D layers store their weights transposed."""

from vllm_lora_compat.mappers.rules import Mapper

MAPPER = Mapper("GPT-2", model_types=("gpt2",), transposed=r"\.(c_attn|c_proj|c_fc)$")
