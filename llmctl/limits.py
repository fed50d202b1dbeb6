"""Every limit on what llmctl accepts."""

MIB = 1 << 20

# One request
STOP_STRINGS = 64
STOP_STRING_CHARS = 1024
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
