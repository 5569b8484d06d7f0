"""Which models declare LoRA for their embedding and head, by release. From vLLM's `embedding_modules`."""

from packaging.version import Version

from vllm_lora_compat.engine.compat.releases import Range
from vllm_lora_compat.mappers.embeddings import OUTPUT_NAMES

# By `model_type`. Some inherit the declaration from Llama's class.
_DECLARED = {
    Range("0.5.4"): ("llama", "mixtral", "phi3", "cohere", "jamba", "minicpm", "nemotron", "deci"),
    Range("0.5.4", "0.8.5"): ("gpt_bigcode",),
    Range("0.5.4", "0.14.1"): ("mistral",),
    Range("0.5.4", "0.23.0"): ("aquila", "internlm", "xverse"),
    Range("0.6.0"): ("exaone", "granite", "phimoe"),
    Range("0.6.2"): ("minicpm3", "solar"),
    Range("0.6.3"): ("granitemoe",),
    Range("0.6.5"): ("cohere2", "telechat"),
    Range("0.6.5", "0.31.0"): ("glm",),
    Range("0.7.0"): ("internlm3",),
    Range("0.7.3", "0.23.0"): ("bamba",),
    Range("0.8.0"): ("granitemoeshared",),
    Range("0.8.3"): ("llama4_text", "nemotron-nas"),
    Range("0.9.0"): ("falcon_h1", "granitemoehybrid"),
    Range("0.9.1"): ("nemotron_h",),
    Range("0.9.2"): ("ernie4_5",),
    Range("0.10.0"): ("exaone4",),
    Range("0.10.2"): ("apertus", "lfm2"),
    Range("0.11.0", "0.31.0"): ("cwm",),
    Range("0.11.1"): ("lfm2_moe",),
    Range("0.16.0"): ("qwen3", "qwen3_moe"),
}
_WITHOUT_HEAD = {"cohere": Range(), "cohere2": Range(), "gpt_bigcode": Range(last="0.7.2")}
# From 0.35 one class serves these. It takes a bare backbone's names, and declares the embedding and head.
_ON_GENERIC_CLASS = (
    *("llama", "qwen2", "qwen2_moe", "phi", "phi3", "gemma", "glm", "olmo", "olmo2", "olmo3", "olmoe", "cwm"),
    *("smollm3", "stablelm", "starcoder2", "gptj", "gpt_neox", "gpt_bigcode", "exaone", "seed_oss", "arcee"),
)


def is_on_generic_class(model_type: str, release: Version) -> bool:
    return release in Range("0.35.0") and model_type in _ON_GENERIC_CLASS


def has_table_lora(model_type: str, release: Version, module: str) -> bool:
    """`module` is the name of an embedding or of an output head."""
    if is_on_generic_class(model_type, release):
        return True
    is_head = module.rpartition(".")[2] in OUTPUT_NAMES
    if is_head and model_type in _WITHOUT_HEAD and release in _WITHOUT_HEAD[model_type]:
        return False
    return any(release in releases and model_type in types for releases, types in _DECLARED.items())
