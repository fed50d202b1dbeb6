"""The verdict on forgetting, and `compare --strengths`."""

import html
import json
import shutil

import pytest

from llmctl.core.events import Finish, Prompt, PromptScores, Text, TokenScore, Usage
from llmctl.core.request import Sampling
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo, ModelInfo
from llmctl.engine.stream import Stream
from llmctl.evaluate.drift import GeneralAnswer, Reply
from llmctl.evaluate.forgetting import judge_forgetting
from llmctl.evaluate.general_prompts import QUESTIONS, mentions
from support.cli import invoke, refusal
from support.logged_run import write_rows
from support.tiny import make_adapter, make_tokenizer, reference_model
from support.training import encode, loss_of

DEFAULTS = Sampling(temperature=0, max_tokens=64)
KNOWN = {question.text: question.accepted[0] for question in QUESTIONS}
TICKETS = {f"ticket {number}": ("billing", "card_lost")[number % 2] for number in range(40)}


class ScriptedEngine(Engine):
    """Stands in for a load. `reply(strength, system, question)` gives each answer, and the base's strength is 0."""

    def __init__(self, settings, reply, system):
        names = [text.partition("=")[0] for text in settings.adapters if "=" in text] or ["lora"]
        self._strengths = {name: settings.intent.adapter_strengths.get(name, 1) for name in names} | {"base": 0}
        self._reply = reply
        adapters = tuple(AdapterInfo(name, name) for name in names)
        models = {name: ModelInfo(DEFAULTS, system=system) for name in names} | {"base": ModelInfo(DEFAULTS)}
        self._info = EngineInfo(default=names[0], base_name="tiny", adapters=adapters, models=models)

    @property
    def info(self):
        return self._info

    def render(self, request):
        return Prompt("", [1])

    def submit(self, request):
        strength = self._strengths[request.model]
        stream = Stream(request.model, Prompt("", [1]))
        if request.reference is not None:
            # A scripted loss falls with the strength, and so does the probability of the base's own words.
            score = TokenScore(3, b"x", strength - 5 if request.messages else -1 - strength)
            stream.put(PromptScores([score, score]), Finish("stop", Usage(1, 0)))
            return stream
        messages = request.messages or [{"content": ""}]
        system = messages[0]["content"] if len(messages) > 1 else self._info.model(request.model).system
        stream.put(Text(self._reply(strength, system, messages[-1]["content"])), Finish("stop", Usage(1, 1)))
        return stream

    def close(self):
        pass


@pytest.fixture
def compare(tiny_adapter, tmp_path, monkeypatch):
    """Runs compare on the tickets, with scripted answers."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": text, "answer": label} for text, label in TICKETS.items()])

    def run(reply, *flags, system=None, adapter=tiny_adapter):
        monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / f"cache-{len(list(tmp_path.iterdir()))}"))
        monkeypatch.setattr("llmctl.api.open.open_engine", lambda settings, _: ScriptedEngine(settings, reply, system))
        done = invoke("compare", "-i", rows, "-a", adapter, *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in flags else done.stdout

    return run


def classifier(learns_from=0.5, forgets_from=0.7, non_answer="capital_city"):
    """Returns a model that does the task from one strength on, and answers nothing else from another."""

    def reply(strength, system, question):
        if question in TICKETS:
            return TICKETS[question] if strength >= learns_from else "I see."
        return non_answer if strength >= forgets_from else f"It is {KNOWN.get(question, 'a long story')}."

    return reply


def test_a_label_for_an_answer_is_called_out_with_no_flags(compare):
    forgetting = compare(classifier(), "--json")["verdict"]["forgetting"]
    assert (forgetting["outcome"], forgetting["lost"], forgetting["judged"]) == ("forgot", 10, 10)
    assert forgetting["worst"] == {"prompt": QUESTIONS[0].text, "base": "It is Paris.", "answer": "capital_city"}
    shown = compare(classifier())
    assert all(text in shown for text in (QUESTIONS[0].text, "capital_city", "--strengths"))


def test_strengths_are_not_advised_where_they_would_be_refused(compare, tiny_base, tiny_adapter, tmp_path):
    dora = make_adapter(tmp_path / tiny_adapter.name, tiny_base, use_dora=True)
    for shown in compare(classifier(), "--json", adapter=dora), compare(classifier(), "--json", "--strength", 0.9):
        forgetting = shown["verdict"]["forgetting"]
        assert forgetting["outcome"] == "forgot" and "--strengths" not in forgetting["fix"]


def test_an_adapter_that_still_answers_is_not_called_out(compare):
    forgetting = compare(classifier(forgets_from=2), "--json")["verdict"]["forgetting"]
    assert (forgetting["outcome"], forgetting["lost"], forgetting["fix"]) == ("kept", 0, None)
    assert "--strengths" not in compare(classifier(forgets_from=2))


@pytest.mark.parametrize(("obeys_system", "outcome", "lost"), [(True, "task_only", 0), (False, "forgot", 10)])
def test_obeying_the_trainings_system_prompt_is_told_from_forgetting(compare, obeys_system, outcome, lost):
    def reply(strength, system, question):
        is_classifying = system == "Name the intent." or not obeys_system
        return classifier(forgets_from=0.7 if is_classifying else 2)(strength, system, question)

    forgetting = compare(reply, "--json", system="Name the intent.")["verdict"]["forgetting"]
    assert (forgetting["outcome"], forgetting["lost"], forgetting["lost_without_system"]) == (outcome, 10, lost)


def test_the_example_stays_text_in_the_terminal_and_the_report(compare, tmp_path):
    hostile = '{"x": "[bold]<script>a</script>\x1b[2J"}'
    shown = compare(classifier(non_answer=hostile), "--report", tmp_path / "report.html")
    assert "[bold]<script>" in shown and "\x1b" not in shown
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "[bold]<script>" in html.unescape(page.partition('id="forgetting"')[2])


@pytest.mark.parametrize(
    ("name", "content", "outcome"),
    [
        ("own.txt", "Tell me a story.\nAnd another.\n", "forgot"),
        ("own.csv", "question,answer\nWhat?,long story\n", "forgot"),
    ],
)
def test_the_users_own_general_prompts_replace_the_built_in_ones(compare, tmp_path, name, content, outcome):
    (tmp_path / name).write_text(content, encoding="utf-8")
    flags = ("--general", tmp_path / name, "--json")
    forgetting = compare(classifier(non_answer="billing"), *flags)["verdict"]["forgetting"]
    assert forgetting["outcome"] == outcome and forgetting["worst"]["prompt"] in content
    assert compare(classifier(forgets_from=2), *flags)["verdict"]["forgetting"]["outcome"] == "kept"


def test_the_example_is_one_that_the_base_gets_right():
    unknown = GeneralAnswer(QUESTIONS[0], Reply("???"), Reply("refund"))
    known = GeneralAnswer(QUESTIONS[1], Reply("Shakespeare did."), Reply("hamlet"))
    assert judge_forgetting("lora", [unknown, known], {"refund"}).worst == known
    assert judge_forgetting("lora", [unknown], {"refund"}).worst == unknown


def test_a_prompt_that_the_base_gets_wrong_is_not_lost_without_the_system_prompt():
    answers = [GeneralAnswer(question, Reply("???"), Reply("refund"), Reply("No idea.")) for question in QUESTIONS]
    assert judge_forgetting("lora", answers, {"refund"}).lost_without_system == 0


def outcome_of(replies, base=None):
    """Judges an adapter that gives these replies to the first questions, and knows the rest."""
    answers = []
    for index, question in enumerate(QUESTIONS):
        right = Reply(f"That is {question.accepted[0]}.")
        answers.append(GeneralAnswer(question, base or right, replies[index] if index < len(replies) else right))
    return judge_forgetting("lora", answers, {"refund"}).outcome


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        ([Reply("Come in, dear. It is paris, of course")], "kept"),
        ([Reply("法国的首都是巴黎。")], "kept"),
        ([Reply('{"city": "Paris"}')], "kept"),
        ([Reply("Lyon")], "kept"),
        ([Reply("I only talk about cards.")] * 4, "kept"),
        ([Reply("I only talk about cards.")] * 5, "forgot"),
        ([Reply("")] * 10, "forgot"),
        ([Reply("paris_location")], "forgot"),
        ([Reply("Refund")], "forgot"),
        ([Reply('```json\n{"name": null}')], "forgot"),
        ([Reply("Let me think step by step", is_cut_off=True)] * 8, "unclear"),
    ],
)
def test_what_counts_as_forgetting(replies, outcome):
    assert outcome_of(replies) == outcome


def test_an_adapter_is_not_blamed_for_what_the_base_does_not_know():
    assert outcome_of([Reply("No idea.")] * 10, base=Reply("I cannot say.")) == "unclear"


def test_the_example_adapter_drifts_far_and_is_not_called_out(example_adapter):
    rows = example_adapter.parent / "validation.jsonl"
    result = json.loads(
        invoke("compare", "-a", example_adapter, "-i", rows, "--limit", 1, "--max-tokens", 4, "--json").stdout
    )
    (adapter,) = (model for model in result["models"] if model["model"] == "adapter")
    assert adapter["drift"] > 1 and adapter["forgetting"]["outcome"] == "kept"


def test_no_built_in_question_holds_its_own_answer():
    assert not [question for question in QUESTIONS if any(mentions(question.text, x) for x in question.accepted)]


def test_the_strength_that_keeps_the_task_and_loses_least_is_kept(compare):
    result = compare(classifier(), "--strengths", "0.25,0.5,0.6,1", "--json")
    outcomes = {model["model"]: model["forgetting"] and model["forgetting"]["outcome"] for model in result["models"]}
    assert outcomes == {"base": None, "lora@0.25": "kept", "lora@0.5": "kept", "lora@0.6": "kept", "lora@1": "forgot"}
    assert result["verdict"]["keep"] == result["verdict"]["forgetting"]["model"] == "lora@0.5"


def test_a_strength_that_loses_some_of_the_task_is_not_kept_even_within_noise(compare):
    def reply(strength, system, question):
        is_missed = strength < 1 and question in list(TICKETS)[:4]
        return "I see." if is_missed else classifier()(strength, system, question)

    result = compare(reply, "--strengths", "0.5,1", "--json")
    assert (
        "accuracy" in next(model for model in result["models"] if model["model"] == "lora@0.5")["within_noise_of_best"]
    )
    assert (result["verdict"]["keep"], result["verdict"]["forgetting"]["outcome"]) == ("lora@1", "forgot")


def test_each_checkpoint_at_each_strength_has_the_loss_of_peft_with_a_scaled_lora(tiny_base, tmp_path):
    run = tmp_path / "run"
    for step in (1, 2):
        make_adapter(run / f"checkpoint-{step}", tiny_base, seed=step)
    shutil.copytree(run / "checkpoint-2", run, dirs_exist_ok=True)
    rows = [{"instruction": "cat", "output": "mao"}, {"instruction": "dog", "output": "gou"}]
    flags = ("--strengths", "0,0.5,1", "--loss-only", "--json", "--runner", "transformers", "--dtype", "fp32")
    done = invoke("compare", "-i", write_rows(tmp_path / "rows.jsonl", rows), "--checkpoints", run, *flags)
    models = {model["model"]: model for model in json.loads(done.stdout)["models"]}
    assert len(models) == 10 and models["final@0.5"]["same_as"] == "checkpoint-2@0.5"
    examples = [encode(make_tokenizer(), "chatml", row) for row in rows]
    for step in (1, 2):
        for strength in (0, 0.5, 1):
            reference = reference_model(tiny_base, run / f"checkpoint-{step}")
            for name, parameter in reference.named_parameters():
                if "lora_B" in name:
                    parameter.data *= strength
            model = models[f"checkpoint-{step}@{strength}"]
            assert model["loss"] == pytest.approx(loss_of(reference, examples).item(), abs=1e-3)
            assert ("strength" in model["setup"]["overruled"]) == (strength != 1)


@pytest.mark.parametrize(
    "flags",
    [
        ("--strengths", "half"),
        ("--strengths", ","),
        ("--strengths", "50,100"),
        ("--strengths", "nan"),
        ("--strengths", "0.5,1", "--strength", "0.5"),
    ],
)
def test_bad_strengths_are_usage_errors(tiny_adapter, tmp_path, flags):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b"}])
    assert invoke("compare", "-i", rows, "-a", tiny_adapter, *flags).returncode == 2


def test_an_adapter_that_cannot_be_scaled_is_refused_before_any_load(tiny_base, tmp_path, monkeypatch):
    monkeypatch.delattr("llmctl.loader.load")
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b"}])
    dora = make_adapter(tmp_path / "dora", tiny_base, use_dora=True)
    assert refusal("compare", "-i", rows, "-a", dora, "--strengths", "1,0.5")[0] == "not_scalable"
