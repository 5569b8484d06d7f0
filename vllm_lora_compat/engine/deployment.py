"""What the front end knows at start-up and the workers need. It travels on the engine's LoRAConfig."""

from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_lora_compat.engine import growth, package
from vllm_lora_compat.plan.room import DEFAULTS

_ATTRIBUTE = "_lora_compat"
_is_in_use = False


@dataclass
class Deployment:
    reservations: list[str] = field(default_factory=lambda: list(DEFAULTS))
    samples: list[str] = field(default_factory=list)  # adapters to make room for
    may_raise_rank: bool = False
    checkpoint: str = ""  # "" when the weights did not come from files
    checkpoint_options: dict[str, Any] = field(default_factory=dict)
    tokenizer: str = ""
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    base_vocabulary: int = 0
    vocabulary: int = 0  # larger than the base's when room was made for added tokens
    is_encoder_decoder: bool = False
    shards_sampling: bool = False
    splits_tokens: bool = False  # each worker routes a part of them to the experts
    uses_mla: bool = False
    absorbs_in_prompts: bool = False  # sparse latent attention can be made to read prompts as it decodes
    has_drafter: bool = False
    workers: int = 1

    def read_config(self, config: Any) -> "Deployment":
        model, load = config.model_config, config.load_config
        is_dummy = str(getattr(load.load_format, "value", load.load_format)).lower() == "dummy"
        self.checkpoint = "" if is_dummy else model.model
        self.checkpoint_options = {"revision": model.revision, "cache_dir": load.download_dir}
        self.tokenizer = "" if model.skip_tokenizer_init else model.tokenizer
        self.tokenizer_options = {
            "tokenizer_mode": model.tokenizer_mode,
            "trust_remote_code": model.trust_remote_code,
            "revision": model.tokenizer_revision,
        }
        self.dtype = model.dtype
        self.base_vocabulary = self.vocabulary = model.get_vocab_size()
        self.is_encoder_decoder = bool(getattr(model, "is_encoder_decoder", False))
        self.has_drafter = config.speculative_config is not None
        self.workers = config.parallel_config.world_size
        self.splits_tokens = bool(getattr(config.parallel_config, "use_sequence_parallel_moe", False))
        self.uses_mla = bool(getattr(model, "use_mla", False))
        is_forced = getattr(getattr(config, "attention_config", None), "sparse_mla_force_mqa", False)
        self.absorbs_in_prompts = bool(is_forced) and hasattr(model.hf_text_config, "index_topk")
        self.shards_sampling = bool(getattr(config.parallel_config, "enable_batch_sharded_sampling", False))
        return self

    def absorbs(self, module: str) -> bool:
        """Latent attention folds this layer into its own weights, and never calls it while decoding."""
        return self.uses_mla and module.endswith(".kv_b_proj")

    def attach(self, lora_config: Any) -> None:
        setattr(lora_config, _ATTRIBUTE, self)
        self._arrive()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker unpickles this before it loads weights, and the loader sees no config.
        vars(self).update(state)
        self._arrive()

    def _arrive(self) -> None:
        global _is_in_use
        _is_in_use = True
        growth.expect(self.base_vocabulary, self.vocabulary)


def is_in_use() -> bool:
    """Whether this process belongs to an engine that serves adapters."""
    return _is_in_use


def is_attached(lora_config: Any) -> bool:
    return hasattr(lora_config, _ATTRIBUTE)


def deployment_of(lora_config: Any) -> Deployment:
    """An engine whose config was not built from EngineArgs gets the defaults of an open deployment."""
    if not is_attached(lora_config):
        config = _current_config()
        (Deployment().read_config(config) if config else Deployment()).attach(lora_config)
    deployment: Deployment = getattr(lora_config, _ATTRIBUTE)
    return deployment


def _current_config() -> Any:
    """The engine's whole config, while a worker loads the model. None on releases that keep it private."""
    current = package.find(".config:get_current_vllm_config_or_none", ".config:get_current_vllm_config")
    config = current() if current else None
    return config if getattr(config, "model_config", None) else None
