"""A tiny model with random weights, from the default config of any of transformers' architectures."""

import re

import torch
import transformers

from tests.support.models import END, Base, scratch
from tests.zoo.checkpoints import publish
from tests.zoo.processing import PATCHES, VOCABULARY, image_side, preprocessor, tilings

LAYERS, WIDTH, HEADS, EXPERTS = 2, 128, 2, 2
MOST_PARAMETERS = 40_000_000
_SMALL = {
    name: value
    for names, value in (
        ("num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers", LAYERS),
        ("hidden_size n_embd d_model word_embed_proj_dim embedding_size embed_dim", WIDTH),
        ("out_hidden_size output_dim projection_dim text_hidden_size projector_hidden_size", WIDTH),
        (
            "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads",
            HEADS,
        ),
        ("intermediate_size ffn_dim n_inner ffn_hidden_size dense_intermediate_size", 192),
        ("intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim", 192),
        ("head_dim global_head_dim", 64),
        ("unpadded_vocab_size", VOCABULARY),
        ("vocab_size vocab_size_per_layer_input", VOCABULARY),
        ("bos_token_id eos_token_id pad_token_id cls_token_id sep_token_id", END),
        ("initializer_range init_std", 0.06),
        ("num_kv_shared_layers num_nextn_predict_layers", 0),
        ("q_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size", 64),
        ("linear_key_head_dim linear_value_head_dim", 32),
        ("linear_num_key_heads linear_num_value_heads", HEADS),
        ("mm_tokens_per_image image_seq_length", PATCHES**2 // 4),
        ("n_group topk_group first_k_dense_replace", 1),
    )
    for name in names.split()
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Every token takes every expert: in half precision a near tie would otherwise choose another one.
_EXPERT_CHOICES = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts", "num_experts_per_token")
_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CONVOLUTIONS = {"block_dim": WIDTH, "conv_dim": WIDTH, "layer_types": ["conv", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
_GEMMA4_TOWER = {"hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 1, "head_dim": 64}
_GEMMA4_TOWER |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "default_output_length": 280}
_CONFORMER = {"hidden_dim": WIDTH, "dim_head": 64, "context_size": 20, "max_pos_emb": 32}
_NOMIC = {"activation_function": "swiglu", "n_embd": WIDTH, "n_inner": 192, "n_layer": LAYERS}
_NOMIC |= dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"), False)
_NOMIC |= {"rotary_emb_scale_base": None, "layer_norm_epsilon": 1e-12}
# What the published checkpoints state, and transformers' defaults leave out or leave too large.
_PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "blip-2": {"num_query_tokens": 4},
    "blip_2_qformer": {"encoder_hidden_size": WIDTH},
    # vLLM's GELU is the exact one, and differs from transformers' on larger inputs.
    "bloom": {"initializer_range": 0.02},
    "deepseek_v3": _BIASED_ROUTER,
    "falcon": {"ffn_hidden_size": 4 * WIDTH},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "gemma4_text": {"pad_token_id": 0},  # whose per-layer inputs vLLM gives to an image's tokens
    "gemma": {"use_bidirectional_attention": False},  # in PaliGemma, as on vLLM's CPU backend
    "glm4v_text": {"attention_bias": True},
    "glmasr_encoder": {"intermediate_size": 4 * WIDTH},
    "granite_speech": {"has_lora_adapter": False},
    "granite_speech_encoder": _CONFORMER,
    "granite_speech_plus": {"has_lora_adapter": False},
    "granite_speech_plus_encoder": _CONFORMER,
    "gte": {"position_embedding_type": "rope"},
    "glm4_moe": {"head_dim": 64},
    "glm4v_moe_text": {"head_dim": 64, "use_qk_norm": False},
    "glm4_moe_lite": _BIASED_ROUTER | {"first_k_dense_replace": 1},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "laguna": {"num_attention_heads_per_layer": [HEADS] * LAYERS},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS | {"num_dense_layers": 1},
    "llama4_text": {
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
        "moe_layers": [1],
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
    },
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH}
    | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), WIDTH),
    # vLLM's kernel for the identity experts takes whole blocks of 256 channels.
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "expert_ffn_hidden_size": 64}
    | {"zero_expert_num": 1, "zero_expert_type": "identity", "moe_topk": EXPERTS + 1, "hidden_size": 256},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "nomic_bert": _NOMIC,
    # The published value needs a GPU.
    "olmo_hybrid": {"linear_allow_neg_eigval": False},
    "qwen3_asr_encoder": {"conv_chunksize": 500, "downsample_hidden_size": 32},
    "qwen3_omni_moe_audio_encoder": {"downsample_hidden_size": 32},
    "qwen3_omni_moe_vision_encoder": {"image_size": 64, "apply_vit_abs_pos_embed": True},
    "qwen3_next": {"linear_num_value_heads": 2 * HEADS},
    # transformers tells the published layout of the experts from its own by their shape.
    "qwen3_vl_moe_text": {"norm_topk_prob": True, "moe_intermediate_size": 48},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "siglip2_vision_model": {"vision_use_head": False},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"mamba_num_heads": 4, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 16}
    | {"layers_block_type": ["mamba", "attention", "mlp"]},
    "zaya": {"num_experts_per_tok": 1},
}


class NotShrunk(Exception):
    pass


def has_experts(model):
    return any(p.ndim == 3 and "expert" in name for name, p in model.named_parameters())


def shrunk(architecture):
    model_class, path = getattr(transformers, architecture), scratch() / architecture
    processor, token_ids = preprocessor(model_class)
    config = model_class.config_class(**_changes(model_class.config_class(), token_ids))
    with torch.device("meta"):
        if (size := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise NotShrunk(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        for parameter in model.parameters():  # zeros and unit norms would hide mistakes
            if parameter.ndim == 1 or not parameter.any():
                parameter += (0.1 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    model.save_pretrained(path)
    processor.save_pretrained(path)
    publish(path, config)
    return Base(path, architecture)


def _changes(default, token_ids):
    fields = default.to_dict()
    changed = {name: value for name, value in _SMALL.items() if name in fields}
    changed = {name: v for name, v in changed.items() if fields[name] is not None or "rank" not in name}
    if "num_key_value_heads" in fields:
        is_grouped = fields["num_key_value_heads"] not in (None, fields.get("num_attention_heads"))
        changed["num_key_value_heads"] = 1 if is_grouped else HEADS
    if "vocab_size" in fields and (fields.get("max_position_embeddings") or 4096) < 4096:
        changed["max_position_embeddings"] = 4096  # for an image's tokens
    if "qk_rope_head_dim" in fields:  # latent attention derives its head's size from that
        changed.pop("head_dim", None)
    if any(fields.get(name) not in (None, 0, 1) for name in _EXPERT_COUNTS):
        changed |= {name: EXPERTS for name in (*_EXPERT_COUNTS, *_EXPERT_CHOICES) if name in fields}
    if "image_size" in fields and "patch_size" in fields:
        side = image_side(default)
        changed["image_size"] = side if isinstance(fields["image_size"], int) else [side, side]
    if "image_grid_pinpoints" in fields:
        changed["image_grid_pinpoints"] = tilings(default.vision_config)
    for name, value in fields.items():
        if name in default.sub_configs and (part := getattr(default, name)):
            changed[name] = {"model_type": part.model_type} | _kept(part) | _changes(part, token_ids)
        elif (token := re.fullmatch(r"(\w+_token)_(id|index)", name)) and name not in _SMALL and value:
            changed[name] = token_ids(token[1])
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            changed[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif isinstance(value, list) and re.search("indexes|feature_layer", name):
            changed[name] = [0]
        if name in _SMALL and isinstance(value, list) and "token" not in name:
            changed[name] = [_SMALL[name]] * LAYERS
    if sections := _rotary_sections(default, fields):
        changed["rope_parameters"] = fields["rope_parameters"] | sections
    if default.model_type == "blip-2":
        changed["image_token_index"] = token_ids("image_token")
    if default.model_type.endswith("_thinker"):  # whose code reads it, though its config has no default
        changed["vision_start_token_id"] = token_ids("vision_start_token")
    return changed | _PUBLISHED.get(default.model_type, {})


def _kept(part):
    """What a wrapper's default sets in one of its parts."""
    usual = type(part)().to_dict()
    return {name: value for name, value in part.to_dict().items() if usual.get(name) != value}


def _rotary_sections(default, fields):
    """The published checkpoints state these, and vLLM goes by that."""
    rope = fields.get("rope_parameters") or {}
    by_place = re.search("qwen.*(vl|omni|3_5|4_exp)|glm4v|glm_ocr|paddleocr", default.model_type)
    if "mrope_section" not in rope and not (by_place and "rope_theta" in rope and "vocab_size" in fields):
        return None
    share = rope.get("partial_rotary_factor", 0.5 if "glm" in default.model_type else 1.0)
    pairs = int(_SMALL["head_dim"] * share) // 2
    stated = {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    stated |= {"partial_rotary_factor": share} if share < 1 else {}
    return stated | ({"mrope_interleaved": True} if re.match("qwen[34]", default.model_type) else {})
