"""A tiny model with random weights, from the default config of any of transformers' decoders."""

import torch
import transformers

from tests.support.models import END, VOCABULARY, Base, make_tokenizer, scratch

LAYERS = 2
MOST_PARAMETERS = 30_000_000
_SMALL = {
    name: value
    for names, value in (
        ("num_hidden_layers num_layers n_layer n_layers", LAYERS),
        ("hidden_size n_embd d_model word_embed_proj_dim embedding_size", 256),
        ("num_attention_heads n_head n_heads num_heads", 4),
        ("intermediate_size ffn_dim n_inner ffn_hidden_size dense_intermediate_size", 320),
        ("head_dim", 64),
        ("vocab_size vocab_size_per_layer_input", VOCABULARY),
        ("bos_token_id eos_token_id pad_token_id", END),
        ("initializer_range init_std", 0.05),
        ("num_kv_shared_layers", 0),
    )
    for name in names.split()
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class NotShrunk(Exception):
    pass


def has_experts(architecture):
    config = getattr(transformers, architecture).config_class()
    return "moe" in architecture.lower() or any(
        getattr(config, name, 0) not in (None, 0, 1) for name in _EXPERTS
    )


def shrunk(architecture):
    model_class = getattr(transformers, architecture)
    default = model_class.config_class()
    fields = default.to_dict()
    changed = {name: value for name, value in _SMALL.items() if name in fields}
    if "num_key_value_heads" in fields:
        changed["num_key_value_heads"] = (
            4 if fields["num_key_value_heads"] == default.num_attention_heads else 2
        )
    if "qk_rope_head_dim" in fields:  # latent attention derives its head's size from that
        changed.pop("head_dim", None)
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            changed[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    changed |= {
        name: [_SMALL[name]] * LAYERS
        for name in _SMALL
        if isinstance(fields.get(name), list) and "token" not in name
    }
    config = model_class.config_class(**changed)
    with torch.device("meta"):
        if (size := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise NotShrunk(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)  # zero biases and unit norms would hide mistakes
    path = scratch() / architecture
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return Base(path, architecture)
