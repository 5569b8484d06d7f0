"""Small files as they reach a server: damaged, hostile, or as a trainer writes them."""

import json

from tests.support.models import make_tokenizer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + 64 * b"0" + b"\nsize 412\n"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRIPS_ENDS = {"type": "Strip", "content": "Ġ", "start": 1, "stop": 1}


def replacing(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def linked_to_nothing(adapter, name):
    copy = adapter.copy()
    (copy.path / name).unlink(missing_ok=True)
    (copy.path / name).symlink_to("../../blobs/0")
    return copy


def with_json(adapter, name, content):
    return adapter.with_file(name, json.dumps(content).encode())


def as_it_stands(folder):
    """Its tokenizer is then built from tokenizer.json alone, as Llama 3's is."""
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )


def with_steps(adapter, **steps):
    """It gets the base model's tokenizer, with these parts of tokenizer.json replaced."""
    copy = adapter.copy()
    for path in adapter.base.path.glob("*token*.json"):
        (copy.path / path.name).write_bytes(path.read_bytes())
    saved = json.loads((copy.path / "tokenizer.json").read_bytes())
    (copy.path / "tokenizer.json").write_text(json.dumps(saved | steps))
    return copy


def with_tokenizer(adapter, *added, **special):
    copy, tokenizer = adapter.copy(), make_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(copy.path)
    return copy


def swift_args(prompt, chat_sep, default_system=None, **more):
    """As ms-swift 4 records a template."""
    record = (
        f"TemplateMeta(template_type='own', prefix=[], prompt={prompt!r}, chat_sep={chat_sep!r}, "
        "suffix=[['eos_token_id']], template_cls=<class 'swift.template.base.Template'>, "
        f"default_system={default_system!r}, auto_add_bos=False, stop_words=[])"
    )
    return {"swift_version": "4.6.0", "template": "own", "template_meta": record, "system": None} | more
