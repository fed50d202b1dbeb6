"""Reads an answer: its tokens become text, reasoning and tool calls, and a grammar can hold it to a schema."""
