"""Seeded chats with tools, calls and results, in the key order that Ollama can keep."""

import random

TEXTS = [
    "你好 12 🙂",
    'Say "a, b": {x}',
    "<b>&amp;</b> \\u003c \\",
    "two\nlines\tand [] {}",
    " padded\u3000\n",
    "\u2028é",
]
SEARCH = {
    "query": {"type": "string", "description": 'What to find, as in "a: <b> & {}".'},
    "limit": {"type": "integer", "description": "最多几条"},
    "filters": {"type": "array", "items": {"type": "string"}, "description": "Tags."},
    "order": {"type": "string", "description": "Which first.", "enum": ["new", "old"]},
}


def tool(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("search", "Finds pages.\nQuickly.", SEARCH, ["query", "limit"]), tool("now", "现在几点", {}, [])]


def _call(chance):
    optional = {"filters": ["a, b", {"deep": [None, True, {}]}], "order": chance.choice([False, None, -1.5, "new"])}
    arguments = {"query": chance.choice(TEXTS), "limit": 3} | chance.choice([{}, optional])
    name, arguments = chance.choice([("search", arguments), ("search", arguments), ("now", {})])
    return {
        "id": f"id{chance.randrange(10**7):07}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def random_chat(seed, calls=True):
    """Returns a chat that ends where the model is to answer."""
    chance = random.Random(seed)

    def turn(role, **more):
        return {"role": role, "content": chance.choice(TEXTS)} | more

    chat = [turn("system")] if chance.random() < 0.5 else []
    for rounds_left in reversed(range(chance.randint(1, 3))):
        chat.append(turn("user"))
        for _ in range(chance.randint(0, 2) if calls else 0):
            made = [_call(chance) for _ in range(chance.randint(1, 3))]
            content = chance.choice(["", "Let me look."])
            thought = chance.choice([{}, {"thinking": "I need a tool.\n"}])
            chat.append(turn("assistant", content=content, tool_calls=made, **thought))
            chat += [turn("tool", tool_call_id=call["id"]) for call in made]
        if rounds_left:
            chat.append(turn("assistant"))
    return chat
