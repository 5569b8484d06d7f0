"""Pixtral from Mistral's own files. Neither loader relates all of their names to transformers'."""

from vllm_lora_compat.mappers.rules import Mapper

_PROJECTOR = r"^(model\.)?multi_modal_projector\."

MAPPER = Mapper(
    "Pixtral",
    model_types=("pixtral",),
    renames=(
        (r"^(model\.)?vision_tower\.", "vision_encoder."),
        (_PROJECTOR + r"patch_merger\.", "patch_merger."),
        (_PROJECTOR + "norm$", "pre_mm_projector_norm"),
        (_PROJECTOR + "linear_1$", "vision_language_adapter.w_in"),
        (_PROJECTOR + "linear_2$", "vision_language_adapter.w_out"),
    ),
    reordered=r"vision_tower\..*\.[qk]_proj$",
)
