"""An omni model, such as Qwen2.5-Omni, is trained whole or as its thinker. vLLM serves only the thinker."""

from vllm_lora_compat.mappers.rules import Mapper

# transformers 5 moved the thinker's decoder and towers under `model.`.
MAPPER = Mapper(
    "thinker",
    renames=(
        (r"^thinker\.model\.language_model\.", "language_model.model."),
        (r"^(thinker\.)?model\.(?=visual\.|audio_tower\.)", "thinker."),  # as in the checkpoint
    ),
)
