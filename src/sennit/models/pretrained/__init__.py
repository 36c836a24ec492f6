"""Opens pretrained models, adds LoRA to them, and says how they expect their input."""
