"""Prompt tuning and P-tuning. Both save the embeddings of the virtual tokens that go before a prompt."""

from vllm_lora_compat.adapter.config import whole
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import FROM_TRAINER
from vllm_lora_compat.adapter.limits import VIRTUAL_TOKENS, check
from vllm_lora_compat.adapter.methods.translation import Saved, check_shapes
from vllm_lora_compat.refusal import WITH_PEFT, AdapterRefused, Code, list_names, printable

_KEY = "prompt_embeddings"
_FIELDS = (
    *("num_virtual_tokens", "token_dim", "num_transformer_submodules", "num_attention_heads", "num_layers"),
    *("prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"),
    *("encoder_reparameterization_type", "encoder_hidden_size", "encoder_num_layers", "encoder_dropout"),
)


def read(saved: Saved) -> Adapter:
    config, count = (
        saved.config(_FIELDS),
        whole("num_virtual_tokens", saved.values.get("num_virtual_tokens"), 1),
    )
    check("the number of virtual tokens", count, VIRTUAL_TOKENS)
    if config.task != "CAUSAL_LM":
        cause = (
            f"virtual tokens are served only for CAUSAL_LM, and its task_type is '{printable(config.task)}'"
        )
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, WITH_PEFT)
    tensors = saved.keyed()
    if (rows := tensors.pop(_KEY, None)) is None:
        raise AdapterRefused(Code.MISSING_TENSOR, f"{_KEY} is missing", FROM_TRAINER)
    if tensors:
        cause = f"it has other tensors beside its virtual tokens ({list_names(tensors)})"
        raise AdapterRefused(Code.UNKNOWN_TENSOR, cause, WITH_PEFT)
    check_shapes(_KEY, [rows], "nd")
    if len(rows) != count:
        raise AdapterRefused(
            Code.WRONG_SHAPE, f"it has {len(rows)} virtual tokens, not {count}", FROM_TRAINER
        )
    return Adapter(config, [], virtual_tokens=rows)
