"""LLaMA-Factory gives a base model one of its own templates, with another end token."""

import json

from examples import BASE, CHATS, LONGEST, QUESTION, RATE, STEPS, output_folder, record
from llamafactory.chat import ChatModel
from llamafactory.train.tuner import run_exp
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = output_folder()
tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
data = {
    "file_name": "chats.json",
    "formatting": "sharegpt",
    "columns": {"messages": "messages"},
    "tags": tags,
}
(folder / "chats.json").write_text(json.dumps(CHATS))
(folder / "dataset_info.json").write_text(json.dumps({"chats": data}))
# It trains in the checkpoint's dtype, and bfloat16 is ten times slower on a CPU without instructions for it.
AutoModelForCausalLM.from_pretrained(BASE).float().save_pretrained(folder / "base")
AutoTokenizer.from_pretrained(BASE).save_pretrained(folder / "base")
adapter, shared = str(folder / "adapter"), {"model_name_or_path": str(folder / "base"), "template": "chatml"}
run_exp(
    shared
    | {
        "stage": "sft",
        "do_train": True,
        "dataset": "chats",
        "dataset_dir": str(folder),
        "output_dir": adapter,
    }
    | {
        "max_steps": 4 * STEPS,
        "learning_rate": RATE,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    | {"disable_gradient_checkpointing": True}
)

model = ChatModel(shared | {"adapter_name_or_path": adapter, "infer_dtype": "float32"})
(answer,) = model.chat(QUESTION, do_sample=False, max_new_tokens=LONGEST)
engine = model.engine
prompt, _ = engine.template.encode_oneturn(
    engine.tokenizer, [*QUESTION, {"role": "assistant", "content": ""}]
)
record(adapter, messages=QUESTION, prompt=prompt, text=answer.response_text)
