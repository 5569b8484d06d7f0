"""sentence-transformers trains another pooling, a Dense layer and a prompt beside the LoRA."""

from datasets import Dataset
from examples import PAIRS, RATE, output_folder, record
from peft import LoraConfig
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

base, adapter = "sentence-transformers/all-MiniLM-L6-v2", output_folder() / "adapter"
modules = [Transformer(base), Pooling(384, "cls"), Dense(384, 128), Normalize()]
model = SentenceTransformer(modules=modules, prompts={"query": "query: "}, default_prompt_name="query")
model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
questions, answers = map(list, zip(*PAIRS, strict=True))
arguments = SentenceTransformerTrainingArguments(
    output_folder() / "run", max_steps=5, learning_rate=RATE, use_cpu=True, save_strategy="no", report_to=[]
)
data = Dataset.from_dict({"question": questions, "answer": answers})
SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model)).train()
model.save(str(adapter), create_model_card=False)

record(adapter, base, texts=questions, vectors=SentenceTransformer(str(adapter)).encode(questions).tolist())
