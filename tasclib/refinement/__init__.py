"""The refinement stage: one training loop, over adapters on cached embeddings or over LoRA from pixels."""
