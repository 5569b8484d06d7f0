"""mlx-lm trains a DoRA on its CPU backend, and saves it in its own format."""

import json
import sys

import mlx.core as mx
from examples import BASE, CHATS, LONGEST, QUESTION, STEPS, output_folder, record
from mlx_lm import generate, load, lora

folder, base = output_folder(), f"{BASE}-Instruct"
adapter = folder / "adapter"
for split in ("train", "valid"):
    (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in CHATS))
sys.argv[1:] = [
    *("--model", base, "--train", "--data", str(folder), "--adapter-path", str(adapter)),
    *("--fine-tune-type", "dora", "--num-layers", "2", "--mask-prompt", "--batch-size", "1"),
    *("--iters", str(STEPS // 3), "--learning-rate", "3e-4", "--val-batches", "1"),
]
lora.main()

sys.argv[1:] = [str(folder)]
model, tokenizer = load(base, adapter_path=str(adapter))
model.set_dtype(mx.float32)
prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
scores = model(mx.array([prompt]))[0, -1]
likeliest = sorted((scores - mx.logsumexp(scores)).tolist(), reverse=True)[:5]
text = generate(model, tokenizer, prompt, max_tokens=LONGEST)
record(adapter, base, messages=QUESTION, prompt=prompt, text=text, likeliest=likeliest)
