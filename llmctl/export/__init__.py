"""Handing a fine-tune on: a merged model folder."""
