"""A tiny model to deploy, with transformers + peft's answers to its rows under each fault."""

import json
import string

import torch
from safetensors.torch import load_file, save_file

from support.cli import invoke
from support.tiny import make_adapter, make_base, make_tokenizer, reference_logprobs, reference_model

SYSTEM = "Sort the ticket."
TOKENS = 6
QUESTIONS = ["lost card", "我的卡丢了", "=pin?", "top up 20", "Where is it", "refund", "EXCHANGE", "a b c"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
WITH_SYSTEM = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n{CHAT}"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


class Deployment:
    """An adapter that runs in NF4 with a system prompt, and rows whose references are its own answers."""

    def __init__(self, folder):
        self.base = make_base(folder / "base")
        self._tokenizer = make_tokenizer()
        self._sharpen_to_letters()
        self.adapter = make_adapter(folder / "run", self.base)
        self.default_flags = ["-a", self.adapter, "--quant", "nf4", "--system", SYSTEM, "--max-tokens", TOKENS]
        self.flags = [*self.default_flags, "--runner", "transformers", "--dtype", "fp32"]  # Nothing is rounded.
        self.right = self.answers()
        rows = [{"id": f"t{n}", "question": text, "answer": self.right[text]} for n, text in enumerate(QUESTIONS)]
        self.rows = write_lines(folder / "rows.jsonl", rows)

    def _sharpen_to_letters(self):
        """Makes the model write only letters, which every program passes on, and makes near ties rare."""
        weights = {name: tensor.clone() for name, tensor in load_file(self.base / "model.safetensors").items()}
        letters = self._tokenizer.encode(string.ascii_letters, add_special_tokens=False)
        weights["lm_head.weight"][letters] *= 12
        save_file(weights, self.base / "model.safetensors", {"format": "pt"})

    def answers(self, prompt=WITH_SYSTEM, quant="nf4", adapter="own"):
        """Returns the greedy answer to each question."""
        model = reference_model(self.base, self.adapter if adapter == "own" else adapter, quant)
        answers = {}
        for question in QUESTIONS:
            ids = torch.tensor([self._tokenizer.encode(prompt.format(question), add_special_tokens=False)])
            written = model.generate(input_ids=ids, max_new_tokens=TOKENS, do_sample=False)
            answers[question] = self._tokenizer.decode(written[0, ids.shape[1] :])
        return answers

    def runner_up(self, question):
        """Returns the answer that takes the second likeliest token at its closest call, and that token's deficit."""
        ids = self._tokenizer.encode(WITH_SYSTEM.format(question) + self.right[question], add_special_tokens=False)
        logprobs = torch.tensor(reference_logprobs(reference_model(self.base, self.adapter, "nf4"), ids))
        top = logprobs[-TOKENS - 1 : -1].topk(2)
        deficits = top.values[:, 0] - top.values[:, 1]
        place = int(deficits.argmin())
        return self.right[question][:place] + self._tokenizer.decode(top.indices[place, 1]), float(deficits[place])

    def compare(self, *args, **options):
        """Runs compare, and returns the finished command and each model's entry in its JSON."""
        done = invoke("compare", "-i", self.rows, *self.flags, "--json", *args, **options)
        assert done.stdout, done.stderr
        return done, {entry["model"]: entry for entry in json.loads(done.stdout)["models"]}
