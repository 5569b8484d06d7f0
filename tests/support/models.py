"""Tiny base models: real architectures with random weights, and a byte-level tokenizer."""

import functools
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 400
END, IMAGE_START, IMAGE_END, IMAGE, VIDEO = range(256, 261)
SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IMAGE_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>Describe it."
CHAT_TEMPLATE = (
    "{% for m in messages %}{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)

_SHARED = {"vocab_size": VOCABULARY, "initializer_range": 0.08, "bos_token_id": END, "eos_token_id": END}
_ENCODER = _SHARED | {
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
# One key head, so that two workers each hold a copy of it.
DECODER = _ENCODER | {
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "pad_token_id": END,
}


def _vision_language(**vision):
    text = DECODER | {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
    text |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6}  # some releases save no defaults
    ids = {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    ids |= {"image_token_id": IMAGE, "video_token_id": VIDEO, "tie_word_embeddings": False}
    nested = {"text_config": text} if int(transformers.__version__.split(".")[0]) >= 5 else text
    return nested | ids | {"vision_config": {"depth": 1, "num_heads": 2, **vision}}


@dataclass(frozen=True)
class Architecture:
    name: str
    config: dict = field(default_factory=lambda: DECODER)


_MOE = {
    "head_dim": 64,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "num_hidden_layers": 1,
}
_LATENT = {
    "num_key_value_heads": 2,
    "first_k_dense_replace": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
_PER_LAYER_INPUTS = {
    "head_dim": 64,
    "global_head_dim": 64,
    "tie_word_embeddings": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
_SPEECH = {
    **_SHARED,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 160 for half in ("encoder", "decoder")},
    "d_model": 128,
    "init_std": 0.08,
    "max_source_positions": 50,  # one second
    "pad_token_id": END,
    "decoder_start_token_id": IMAGE_START,
    "begin_suppress_tokens": None,
}
_LISTENING = {
    "text_config": DECODER | {"model_type": "llama", "head_dim": 64},
    "audio_config": {
        "hidden_size": 64,
        "intermediate_size": 256,  # the projector takes four frames at once
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.08,
    },
    "audio_token_id": IMAGE,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "qwen2": Architecture("Qwen2ForCausalLM"),
    "qwen2_tied": Architecture("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "qwen3": Architecture("Qwen3ForCausalLM", DECODER | {"head_dim": 64}),
    "qwen3_shallow": Architecture("Qwen3ForCausalLM", DECODER | {"head_dim": 64, "num_hidden_layers": 1}),
    "qwen3_deep": Architecture(
        "Qwen3ForCausalLM",
        DECODER
        | {"head_dim": 64, "num_hidden_layers": 6, "intermediate_size": 256, "initializer_range": 0.05},
    ),
    "qwen3_wide": Architecture(
        "Qwen3ForCausalLM",
        DECODER
        | {"hidden_size": 2048, "intermediate_size": 8192, "initializer_range": 0.02}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    ),
    "qwen3_tied": Architecture("Qwen3ForCausalLM", DECODER | {"head_dim": 64, "tie_word_embeddings": True}),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", DECODER | _MOE),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM", DECODER | _MOE | {"shared_expert_intermediate_size": 64}
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        DECODER | {"num_local_experts": 3, "intermediate_size": 48, "num_hidden_layers": 1},
    ),
    "deepseek": Architecture("DeepseekV3ForCausalLM", DECODER | _LATENT),
    "qwen2_classifier": Architecture("Qwen2ForSequenceClassification"),
    "llama": Architecture("LlamaForCausalLM"),
    "mistral": Architecture("MistralForCausalLM", DECODER | {"head_dim": 64, "sliding_window": None}),
    "llama_classifier": Architecture("LlamaForSequenceClassification"),
    "cohere": Architecture("CohereForCausalLM", DECODER | {"tie_word_embeddings": True, "logit_scale": 0.5}),
    "olmo2": Architecture("Olmo2ForCausalLM"),
    "phi": Architecture("PhiForCausalLM", DECODER | {"num_key_value_heads": 2}),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", _ENCODER),
    "phi3": Architecture("Phi3ForCausalLM", DECODER | {"original_max_position_embeddings": 8192}),
    "gemma": Architecture("GemmaForCausalLM", DECODER | {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        DECODER
        | {
            "head_dim": 64,
            "tie_word_embeddings": True,
            "final_logit_softcapping": 3.0,
            "hidden_act": "gelu_pytorch_tanh",
        },
    ),
    "gemma3_large_vocabulary": Architecture(
        "Gemma3ForCausalLM", DECODER | {"head_dim": 64, "tie_word_embeddings": True, "vocab_size": 262_144}
    ),
    "gemma4": Architecture("Gemma4ForCausalLM", DECODER | _PER_LAYER_INPUTS),
    "whisper": Architecture("WhisperForConditionalGeneration", _SPEECH),
    "glmasr": Architecture("GlmAsrForConditionalGeneration", _LISTENING),
    "gpt2": Architecture(
        "GPT2LMHeadModel", _SHARED | {"n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 512}
    ),
    "bert": Architecture("BertModel", _ENCODER),
    "bert_classifier": Architecture("BertForSequenceClassification", _ENCODER),
    "bert_masked": Architecture("BertForMaskedLM", _ENCODER),
    "bert_tagger": Architecture("BertForTokenClassification", _ENCODER),
    "roberta_tagger": Architecture("RobertaForTokenClassification", _ENCODER),
    "roberta_classifier": Architecture("XLMRobertaForSequenceClassification", _ENCODER),
    "qwen2_vl": Architecture(
        "Qwen2VLForConditionalGeneration",
        _vision_language(embed_dim=64, hidden_size=128, mlp_ratio=2, in_chans=3),
    ),
    "qwen2_5_vl": Architecture(
        "Qwen2_5_VLForConditionalGeneration",
        _vision_language(
            hidden_size=64, out_hidden_size=128, intermediate_size=96, fullatt_block_indexes=[0]
        ),
    ),
}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="lora-compat-")


def scratch():
    """A folder that lasts as long as the test run."""
    return Path(_scratch().name)


def make_tokenizer(length=VOCABULARY, kind=transformers.Qwen2TokenizerFast):
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *SPECIAL]
    pieces += [f"<unused{index}>" for index in range(len(pieces), VOCABULARY)]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = kind(tokenizer_object=core, additional_special_tokens=SPECIAL[1:])
    tokenizer.add_tokens([f"<added{index}>" for index in range(VOCABULARY, length)])
    return tokenizer


@dataclass(frozen=True)
class Base:
    path: Path
    model_class: str

    def load(self, model_class=None, **options):
        # Eager attention, since the others leave out Gemma's soft cap.
        model_class = getattr(transformers, model_class or self.model_class)
        return model_class.from_pretrained(self.path, attn_implementation="eager", **options).float().eval()


@functools.cache
def base_model(name):
    architecture, path = ARCHITECTURES[name], scratch() / name
    if not hasattr(transformers, architecture.name):
        pytest.skip(f"this release's transformers has no {architecture.name}")
    model_class = getattr(transformers, architecture.name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**architecture.config))
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)  # zero biases and unit norms would hide mistakes
    model.save_pretrained(path)
    _processor(architecture).save_pretrained(path)
    return Base(path, architecture.name)


def _processor(architecture):
    if architecture.config is _SPEECH:
        tokenizer = make_tokenizer(kind=transformers.WhisperTokenizerFast)
        return transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    if architecture.config is _LISTENING:
        hearing = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=2)
        return transformers.GlmAsrProcessor(
            hearing, make_tokenizer(), CHAT_TEMPLATE, "<|image_pad|>", max_audio_len=2
        )
    if "vision_config" not in architecture.config:
        return make_tokenizer()
    sizes = {"min_pixels": 56 * 56, "max_pixels": 84 * 84}
    parts = {"tokenizer": make_tokenizer(), "image_processor": transformers.Qwen2VLImageProcessor(**sizes)}
    parts["chat_template"] = parts["tokenizer"].chat_template = CHAT_TEMPLATE
    if hasattr(transformers, "Qwen2VLVideoProcessor"):
        parts["video_processor"] = transformers.Qwen2VLVideoProcessor(**sizes)
    return getattr(transformers, architecture.name.replace("ForConditionalGeneration", "Processor"))(**parts)


def retrained(base, name, is_changed):
    path = shutil.copytree(base.path, scratch() / f"retrained-{name}")
    torch.manual_seed(1)
    weights = load_file(base.path / "model.safetensors")
    moved = {key: t + 0.05 * torch.randn_like(t) * is_changed(key) for key, t in weights.items()}
    save_file(moved, path / "model.safetensors", {"format": "pt"})
    return replace(base, path=path)
