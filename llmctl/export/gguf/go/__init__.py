"""The Go template with which Ollama makes prompts, worked out from the prompts that llmctl makes."""
