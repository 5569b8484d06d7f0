"""Per-slot torch modules for what the engine's own LoRA layers cannot hold.

vLLM compiles the model and replays CUDA graphs. So a forward here is fixed-shape tensor work on
buffers that exist from the start, with no branch on which adapters are active, and `write` and
`clear` only copy in place. Every buffer has one entry more than there are slots: the last one is
for rows without an adapter. An entry of zeros changes nothing.
"""
