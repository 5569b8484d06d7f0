"""TRL's tutorial: a base model is given the Instruct model's template."""

import torch
from datasets import Dataset
from examples import BASE, CHATS, LONGEST, QUESTION, RATE, STEPS, output_folder, record
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

adapter = output_folder() / "adapter"
config = SFTConfig(
    output_dir=adapter,
    chat_template_path=f"{BASE}-Instruct",
    max_steps=4 * STEPS,  # the base model's unused tokens are nearly alike, so the end is slow to learn
    learning_rate=RATE,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    report_to=[],
)
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(BASE, config, train_dataset=Dataset.from_list(CHATS), peft_config=lora)
trainer.train()
trainer.save_model()

tokenizer = AutoTokenizer.from_pretrained(adapter)
model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
options = {"max_new_tokens": LONGEST, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
answer = model.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :]
record(adapter, messages=QUESTION, prompt=prompt, text=tokenizer.decode(answer, skip_special_tokens=True))
