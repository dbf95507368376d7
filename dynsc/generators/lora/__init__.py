"""LoRA adapters and their file formats."""
