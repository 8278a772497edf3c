"""Commands that launch a recipe many times: `sweep` and `tune`. Only their child processes import torch."""
