"""The transformers runner: every causal architecture, PEFT method and device."""
