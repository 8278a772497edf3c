"""Commands that launch a script many times: `sweep`, `tune` and `check`. Only their child processes import torch."""
