"""The `vllm-lora-compat` command."""
