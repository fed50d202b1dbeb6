"""Adapter folders as users have them, made by changing a copy of a good one."""

import json
import shutil

import numpy as np
import yaml
from safetensors.numpy import load_file, save_file

from llmctl.api.open import open_engine
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request, Sampling
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
IDS = [1, 40, 7, 19, 55, 23, 8, 31, 44, 12]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")


def write_yaml(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(value, allow_unicode=True), encoding="utf-8")
    return path


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def copy_adapter(source, target, tensors=None, **config):
    """`tensors` is a function from the saved arrays to new ones."""
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("README.md"))
    edit_json(target / "adapter_config.json", **config)
    if tensors:
        save_file(tensors(load_file(target / WEIGHTS)), target / WEIGHTS)
    return target


def copy_base(source, target, **config):
    shutil.copytree(source, target)
    edit_json(target / "config.json", **config)
    return target


def renamed(rename):
    return lambda tensors: {rename(key): value for key, value in tensors.items()}


def settings_for(*adapters, model=None, **options):
    return Settings(adapters=tuple(map(str, adapters)), model=model and str(model), **options)


def plan_for(*adapters, intent=None, **options):
    return make_plan(with_intent(settings_for(*adapters, **options), **intent or {}))


def codes(plan, severity=None):
    return [problem.code for problem in plan.problems if severity in (None, problem.severity)]


def only_error(plan):
    (error,) = [problem for problem in plan.problems if problem.severity == "error"]
    return error


def open_exact(*adapters, **options):
    return open_engine(settings_for(*adapters, **{"dtype": "fp32", "device": "cpu"} | options))


def scores(engine, ids=IDS, model=None):
    """The log-probability of each token after the first."""
    request = Request(prompt=ids, model=model, score_prompt=True, sampling=Sampling(max_tokens=0))
    return np.array([token.logprob for token in engine.submit(request).result().prompt_scores[1:]])


def reference_scores(model, ids=IDS):
    from support.tiny import reference_logprobs

    return reference_logprobs(model, ids)[np.arange(len(ids) - 1), ids[1:]]


class Listener(Reporter):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)

    warn = note
