"""ms-swift adds a token, and keeps it and the system prompt in args.json."""

import json
import os

from examples import BASE, LONGEST, RATE, STEPS, output_folder, record

os.environ["USE_HF"] = "1"
from swift import InferArguments, InferRequest, RequestConfig, SftArguments, sft_main
from swift.pipelines.infer import SwiftInfer

folder, base = output_folder(), f"{BASE}-Instruct"
question = [{"role": "user", "content": "Mark this: <mark>"}]
chat = {"messages": [*question, {"role": "assistant", "content": "<mark> Done."}]}
(folder / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 2)
arguments = SftArguments(
    model=base,
    model_type="llama",
    template="chatml",
    system="Be brief.",
    new_special_tokens=["<mark>"],
    modules_to_save=["embed_tokens", "lm_head"],
    dataset=[str(folder / "chats.jsonl")],
    output_dir=str(folder / "run"),
    max_steps=STEPS // 2,
    learning_rate=RATE,
    torch_dtype="float32",
    use_cpu=True,
    gradient_accumulation_steps=1,
    gradient_checkpointing=False,
    save_only_model=True,
    report_to=["none"],
)
adapter = sft_main(arguments)["last_model_checkpoint"]

engine = SwiftInfer(InferArguments(adapters=[adapter], infer_backend="transformers")).infer_engine
config = RequestConfig(max_tokens=LONGEST, temperature=0, return_details=True)
(answer,) = engine.infer([InferRequest(question)], config)
record(
    adapter, base, messages=question, prompt=answer.prompt_token_ids, text=answer.choices[0].message.content
)
