"""What to do about each fault, in the program that runs the deployed copy."""

from llmctl.evaluate.against.target import Program
from llmctl.evaluate.agreement import Cause

_EXPORT = "`llmctl export`"
_MERGE = "`llmctl merge`"
_MERGES_AS_TRAINED = "which has the adapter merged into the weights that it was trained on"
_SEND_SYSTEM = "Send the system prompt as the first message of every request"

# By cause and then by program. "other" serves for a program that has no entry.
_FIXES: dict[Cause, dict[Program, str]] = {
    "no_adapter": {
        "vllm": "Start vLLM with --enable-lora --lora-modules NAME=FOLDER, and send NAME as the model, not the base's "
        f"name. If you do already, vLLM has skipped the adapter's weights: serve the folder that {_MERGE} writes.",
        "llama-server": f"Give llama-server -m the file that {_EXPORT} writes, which has the adapter merged in.",
        "ollama": f"Its Modelfile is FROM the base. Create it again from the Modelfile that {_EXPORT} writes.",
        "gguf": f"The file holds only the base. Write it again with {_EXPORT} and --adapter.",
        "llmctl": "Start `llmctl serve` with --adapter, and send the adapter's name as the model.",
        "other": f"Check that the requests name the adapter, or deploy the folder that {_MERGE} writes.",
    },
    "template": {
        "vllm": f"Start vLLM with --chat-template and the chat_template.jinja that {_MERGE} writes.",
        "llama-server": f"Run the file that {_EXPORT} writes with --jinja, and with no --chat-template.",
        "ollama": f"Create it again from the Modelfile that {_EXPORT} writes, which has the right TEMPLATE.",
        "gguf": f"The file holds another template. Write it again with {_EXPORT}.",
        "llmctl": "Start `llmctl serve` with the same --template and --trained-with as here.",
        "other": f"Give the program the chat_template.jinja that {_MERGE} writes.",
    },
    "system_prompt": {
        "vllm": f"{_SEND_SYSTEM}, or start vLLM with --chat-template and the chat_template.jinja that {_MERGE} writes.",
        "llama-server": f"{_SEND_SYSTEM}, or run the file that {_EXPORT} writes, with --jinja.",
        "ollama": f"Create it again from the Modelfile that {_EXPORT} writes, whose SYSTEM and TEMPLATE keep it.",
        "gguf": f"Write the file again with {_EXPORT}, which puts the system prompt into its template.",
        "llmctl": "Start `llmctl serve` with the same --system and --trained-with as here.",
        "other": f"{_SEND_SYSTEM}, and check that the template keeps it.",
    },
    "precision": {
        "vllm": f"Serve the folder that {_MERGE} writes, {_MERGES_AS_TRAINED}.",
        "llama-server": f"Run the file that {_EXPORT} writes, {_MERGES_AS_TRAINED}.",
        "ollama": f"Create it again from the file that {_EXPORT} writes, {_MERGES_AS_TRAINED}.",
        "gguf": f"Use the file that {_EXPORT} writes, {_MERGES_AS_TRAINED}.",
        "llmctl": "Start `llmctl serve` with the same --quant and --trained-with as here.",
        "other": f"Deploy the folder that {_MERGE} writes, {_MERGES_AS_TRAINED}.",
    },
    "unknown": {
        "vllm": "Check that it has this checkpoint, and vLLM's --quantization and --generation-config.",
        "llama-server": "Check that it has this checkpoint and no --repeat-penalty. If it has 4 or 5 bits, try Q8_0.",
        "ollama": "Check that it has this checkpoint, repeat_penalty 1 and the stops. If it has 4 or 5 bits, try Q8_0.",
        "gguf": "Check that it was made from this checkpoint. If it has 4 or 5 bits, try --type Q8_0.",
        "other": "Check that it is this checkpoint, at temperature 0, with the same penalties and stops.",
    },
}


def fix_for(cause: Cause, program: Program) -> str:
    fixes = _FIXES[cause]
    return fixes.get(program, fixes["other"])
