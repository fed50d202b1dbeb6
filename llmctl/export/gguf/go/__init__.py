"""The Go template with which Ollama makes prompts, learnt from the prompts that llmctl makes."""
