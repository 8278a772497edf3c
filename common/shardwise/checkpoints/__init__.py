"""The backend-neutral checkpoint. docs/checkpoint-format.md specifies it."""
