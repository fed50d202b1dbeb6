"""From a request to token ids, and from generated ids to events."""
