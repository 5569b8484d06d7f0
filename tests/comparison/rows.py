"""The rows of the table in docs/releases.md: one adapter of each kind, by the base model that it needs."""

from dataclasses import dataclass, field

from tests.support.adapters import LANGUAGE, TABLES
from tests.support.kinds import KINDS
from tests.support.models import VOCABULARY
from tests.support.oracle import PROMPT

GROWN = VOCABULARY + 8
TOWER = r".*visual\.blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc\d)"
CLASSIFIER = {"model_class": "Qwen2ForSequenceClassification", "task_type": "SEQ_CLS"}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@dataclass(frozen=True)
class Group:
    """Adapters that share an engine."""

    base: str
    rows: dict
    prompts: list = field(default_factory=lambda: [PROMPT, PROMPT[:6]])  # None is the image prompt


GROUPS = {
    "decoder": Group(
        "qwen2",
        {
            "LoRA": KINDS["plain"],
            "rsLoRA": {"use_rslora": True},
            "`rank_pattern`, `alpha_pattern`": KINDS["rslora_with_patterns"] | {"use_rslora": False},
            "LoRA on the embedding and head": KINDS["embedding_lora"],
            "Saved embedding and head": KINDS["tables"],
            "Shrunk tables": KINDS["shrunk_tables"],
            "Added tokens": {"modules_to_save": TABLES, "vocabulary": GROWN},
            "Trainable tokens": KINDS["trainable_tokens"],
            "Saved norms": KINDS["norms"],
            "Saved linear layers": KINDS["linear_layers"],
            "DoRA": KINDS["dora"],
            "`bias`": KINDS["bias"],
            "`lora_bias`": KINDS["lora_bias"],
            "PiSSA": KINDS["pissa"],
            "OLoRA": KINDS["olora"],
            "Classifier, generating": CLASSIFIER | {"labels": 6},
        },
    ),
    "pooling": Group("qwen2_classifier", {"Classifier, pooling": CLASSIFIER | {"labels": 2}}),
    "vision": Group(
        "qwen2_vl",
        {"Qwen2-VL, decoder": {"target_modules": LANGUAGE}, "Qwen2-VL, tower": {"target_modules": TOWER}},
        [None],
    ),
    "experts": Group("mixtral", {"Experts": EXPERTS | {"lora_alpha": 32}}, [PROMPT]),
}
