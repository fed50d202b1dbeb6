"""A tiny model whose answer is known beforehand."""

from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM

from support.tiny import make_base, make_tokenizer


def make_reciter(folder, pieces):
    """Saves a model that answers every prompt with these pieces: each token's row of the head is the one before."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(pieces)
    model = AutoModelForCausalLM.from_pretrained(
        make_base(folder, vocab_size=len(tokenizer), max_position_embeddings=4096)
    )
    tokens = [*tokenizer.convert_tokens_to_ids(pieces), tokenizer.eos_token_id]
    directions = torch.eye(model.config.hidden_size)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        model.model.embed_tokens.weight[:] = directions[0]
        model.lm_head.weight[tokens[0]] = 5 * directions[0]
        for step, (token, following) in enumerate(pairwise(tokens), 1):
            model.model.embed_tokens.weight[token] = directions[step]
            model.lm_head.weight[following] = 5 * directions[step]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
