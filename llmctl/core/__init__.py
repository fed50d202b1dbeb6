"""The words that all of llmctl shares: requests, events, errors, facts of training and limits."""
