"""The backend-neutral checkpoint. docs/checkpoint-format.md specifies it."""

MODEL_FILE = "model.safetensors"
