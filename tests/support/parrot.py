"""llmctl with a runner that says what the prompt tells it to. Everything above the runner is real.

It answers with the text between the prompt's last [[ and ]], for the byte tokenizer of support.tiny. In that text:
  {prompt} and {sampling}  are replaced by what it was given; {adapter} by the adapter's digest
  ~                        says nothing for as long as the working folder has a file named `hold`
  ^                        as ~, but inside one long step
  !                        fails the step
A load waits while the model's folder has a file named `hold`, and fails if it has one named `fail`.
"""

import json
import re
import time
from pathlib import Path

from tokenizers import Tokenizer

from llmctl import loader
from llmctl.cli.main import main
from llmctl.runners.base import Outcome, Runner

SILENT, END = 1, 2
SECRET = "secret at 0xdeadbeef"


class Parrot(Runner):
    step_tokens, parameters, capacity = 4096, 1234567, 1 << 30
    alive = 0

    def __init__(self, plan, reporter):
        folder = plan.base.folder
        while (folder / "hold").exists():
            time.sleep(0.01)
        if (folder / "fail").exists():
            raise RuntimeError(SECRET)
        assert Parrot.alive == 0, "Two models are in memory."
        Parrot.alive += 1
        self.context, self.max_batch = plan.settings.max_seq or 100_000, plan.settings.max_batch or 8
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._fail, self._hold, self._block = self._encode("!~^")
        self._scripts = {}

    def step(self, works):
        outcomes = [Outcome(self._next(work)) if work.draw else Outcome() for work in works]
        if any(outcome.token == SILENT for outcome in outcomes):
            time.sleep(0.01)
        return outcomes

    def _next(self, work):
        if work.seq not in self._scripts:
            self._scripts[work.seq] = self._script(work)
        script = self._scripts[work.seq]
        while script[0] in (self._hold, self._block):
            if not Path("hold").exists():
                script.pop(0)
            elif script[0] == self._hold:
                return SILENT
            else:
                Path("hold").write_bytes(b"blocked")
                while Path("hold").exists():
                    time.sleep(0.01)
        if script[0] == self._fail:
            raise RuntimeError(SECRET)
        return script.pop(0) if len(script) > 1 else END

    def _script(self, work):
        prompt = self._tokenizer.decode(list(work.draw.history), skip_special_tokens=False)
        text = ["ok", *re.findall(r"\[\[(.*?)\]\]", prompt, re.S)][-1]
        text = text.replace("{sampling}", json.dumps(work.draw.sampling.given()))
        text = text.replace("{adapter}", str(work.adapter))
        return [*self._encode(text.replace("{prompt}", prompt.encode().hex())), END]

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def vocab_size(self, adapter):
        return self._tokenizer.get_vocab_size()

    def add_adapter(self, key, adapter):
        pass

    def remove_adapter(self, key):
        pass

    def free(self, seq):
        self._scripts.pop(seq, None)

    def close(self):
        Parrot.alive -= 1


if __name__ == "__main__":
    loader._make_runner = Parrot
    main()
