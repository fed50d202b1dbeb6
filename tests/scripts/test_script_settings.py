"""What a script says of its base, its precision and its loss."""

import pytest
from transformers import BitsAndBytesConfig

from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.core.precision import Precision
from llmctl.core.training import LossSettings, Resize, RopeScaling
from support.scripts import BASE, IMPORTS, NF4, read, said, script, unsloth_script, write, write_run

FOUR_BIT = Precision(quant="nf4")
EIGHT_BIT = Precision(quant="int8")
UNQUANTISED = Precision()


@pytest.mark.parametrize(
    "arguments",
    [
        "load_in_4bit=True",
        "load_in_4bit=True, bnb_4bit_quant_type='nf4'",
        "load_in_4bit=True, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=['lm_head', 'visual']",
        "load_in_8bit=True",
        "True",
    ],
)
def test_a_bitsandbytes_config_has_the_defaults_of_the_real_one(arguments):
    code = f"BitsAndBytesConfig({arguments})"
    real = eval(code, {"BitsAndBytesConfig": BitsAndBytesConfig})
    assert read(script(load=f"quantization_config={code}")).precision.value == bitsandbytes_precision(real.to_dict())


CONFIG_CLASS = """
@dataclass
class Settings:
    four_bit: bool = field(default=True)
    kind: str = 'nf4'

    def quantisation(self):
        if not self.four_bit:
            return None
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=self.kind, bnb_4bit_use_double_quant=True)
"""
PARSER = "parser = argparse.ArgumentParser()\nparser.add_argument({})\nargs = parser.parse_args()"
IF_ASKED = f"quantization_config={NF4} if args.four_bit else None"
OF_SETTINGS = "quantization_config=settings.quantisation()"


@pytest.mark.parametrize(
    ("before", "load", "expected"),
    [
        ("", "", (UNQUANTISED, "given")),
        ("", "load_in_8bit=True", (EIGHT_BIT, "given")),
        (f"unused = {NF4}", "device_map='auto'", (UNQUANTISED, "given")),
        (f"options = dict(a=1)\noptions['quantization_config'] = {NF4}", "**options", (FOUR_BIT, "given")),
        (f"options = {{}}\noptions.update(quantization_config={NF4})", "**options", (FOUR_BIT, "given")),
        (f"BITS = 4\nq = {NF4} if BITS == 4 else None", "quantization_config=q", (FOUR_BIT, "given")),
        (f"q = {NF4}\nq.bnb_4bit_quant_type = 'fp4'", "quantization_config=q", (Precision(quant="fp4"), "given")),
        (CONFIG_CLASS + "settings = Settings()", OF_SETTINGS, (FOUR_BIT, "given")),
        (CONFIG_CLASS + "settings = Settings(False)", OF_SETTINGS, (UNQUANTISED, "given")),
        (f"q = {NF4} if torch.cuda.is_available() else {NF4}", "quantization_config=q", (FOUR_BIT, "given")),
        # Defaults.
        (PARSER.format("'--four-bit', action='store_true'"), IF_ASKED, (UNQUANTISED, "guessed")),
        (PARSER.format("'--full', dest='four_bit', action='store_false'"), IF_ASKED, (FOUR_BIT, "guessed")),
        ("", "load_in_8bit=os.environ.get('BITS', '8') == '8'", (EIGHT_BIT, "guessed")),
        ("", "load_in_8bit=len(sys.argv) < 2", (EIGHT_BIT, "guessed")),
        (CONFIG_CLASS + "settings = Settings(**read_settings())", OF_SETTINGS, (FOUR_BIT, "guessed")),
        (
            CONFIG_CLASS + "(settings,) = HfArgumentParser(Settings).parse_args_into_dataclasses()",
            OF_SETTINGS,
            (FOUR_BIT, "guessed"),
        ),
        # What cannot be known.
        (PARSER.format("'--four-bit', type=int, required=True"), IF_ASKED, "unknown"),
        (f"q = None\nif torch.cuda.is_available():\n    q = {NF4}", "quantization_config=q", "unknown"),
        (f"try:\n    q = {NF4}\nexcept ImportError:\n    q = None", "quantization_config=q", "unknown"),
        ("from helpers import options", "**options", "unknown"),
        ("import helpers\noptions = {}\nhelpers.fill(options)", "**options", "unknown"),
        ("eight = False\nexec(open('overrides.py').read())", "load_in_8bit=eight", "unknown"),
        (CONFIG_CLASS + "settings = Settings()\nsetattr(settings, input(), 0)", OF_SETTINGS, "unknown"),
        ("", "quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=input())", "unknown"),
    ],
)
def test_the_precision_is_certain_or_a_default_or_unknown(before, load, expected):
    assert said(read(script(before, load=load)).precision) == expected


def test_a_base_that_may_be_stored_quantised_is_not_called_unquantised():
    assert read(script(base="'unsloth/Qwen3-4B-bnb-4bit'")).precision is None


def test_another_quantiser_is_named():
    record = read(script(load="quantization_config=HqqConfig(nbits=4)"))
    assert (record.precision, [problem.code for problem in record.problems]) == (None, ["other_quantiser"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{BASE!r}, quantization_config={NF4}", (FOUR_BIT, "given")),
        (f"{BASE!r}, SFTConfig(model_init_kwargs={{'quantization_config': {NF4}}})", (FOUR_BIT, "given")),
        ("sys.argv[1]", (UNQUANTISED, "given")),
        (f"AutoModelForCausalLM.from_pretrained({BASE!r}), quantization_config={NF4}", (UNQUANTISED, "given")),
        ("helpers.load_model()", "unknown"),
    ],
)
def test_a_trainer_quantises_only_a_model_that_it_loads(arguments, expected):
    assert said(read(f"{IMPORTS}SFTTrainer({arguments}, peft_config=LoraConfig()).train()").precision) == expected


MAIN = f"""{IMPORTS}
def load(name, eight_bit=False):
    try:
        return AutoModelForCausalLM.from_pretrained(name, load_in_8bit=eight_bit)
    except OSError:
        return None

def main(eight_bit=True):
    model = load({BASE!r}, eight_bit)
    if model is None:
        return
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig())
    Trainer(model, TrainingArguments('out')).train()
"""


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("if __name__ == '__main__':\n    main()", (EIGHT_BIT, "given")),
        ("raise SystemExit(main(False))", (UNQUANTISED, "given")),
        ("import fire\nfire.Fire(main)", (EIGHT_BIT, "guessed")),
        ("", (EIGHT_BIT, "guessed")),
    ],
)
def test_a_main_function_is_followed(start, expected):
    assert said(read(MAIN + start).precision) == expected


def test_a_loop_of_the_scripts_own_is_a_training():
    code = f"""{IMPORTS}
model = get_peft_model(AutoModelForCausalLM.from_pretrained({BASE!r}, load_in_8bit=True), LoraConfig())
for batch in loader:
    model(**batch).loss.backward()
"""
    assert {name: fact.value for name, fact in read(code).facts().items()} == {"base": BASE, "precision": EIGHT_BIT}


@pytest.mark.parametrize(
    ("name", "text", "before"),
    [
        ("settings.py", "EIGHT = True", "from settings import *"),
        ("conf/base.py", "class C:\n    eight = True", "from conf import base\nEIGHT = base.C.eight"),
        (
            "run.yaml",
            "model:\n  eight: true",
            "import yaml\nEIGHT = yaml.safe_load(open('run.yaml'))['model']['eight']",
        ),
        ("run.json", '{"eight": true}', "EIGHT = json.loads(Path('run.json').read_text()).get('eight', False)"),
    ],
)
def test_settings_are_read_from_the_files_beside_a_script(name, text, before):
    write(name, text)
    assert said(read(script(before, load="load_in_8bit=EIGHT")).precision) == (EIGHT_BIT, "given")


@pytest.mark.parametrize("name", [".private/keys.json", "../../keys.json"])
def test_hidden_and_distant_files_are_not_read(name):
    write(name, '{"key": "secret"}')
    assert read(script(base=f"json.load(open({name!r}))['key']")).base is None


def test_an_adapter_that_was_merged_first_is_an_earlier_one():
    earlier = write_run("out/sft")
    merge = "model = PeftModel.from_pretrained(model, 'out/sft').merge_and_unload()\ntrainer = SFT"
    record = read(script().replace("trainer = SFT", merge))
    assert (record.base.value, record.earlier.value) == (BASE, (str(earlier),))
    record = read(script().replace("trainer = SFT", merge.replace("'out/sft'", "sys.argv[1]")))
    assert (record.earlier, [problem.code for problem in record.problems]) == (None, ["earlier_unnamed"])


def test_an_adapter_that_is_trained_further_is_not_the_base():
    write_run("first")
    assert read(unsloth_script(base="'first'")).base is None


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ({}, FOUR_BIT),
        ({"load": "load_in_4bit=False"}, UNQUANTISED),
        ({"load": "2048, None, False"}, UNQUANTISED),
        ({"load": "load_in_4bit=False, load_in_8bit=True"}, EIGHT_BIT),
        ({"load": "load_in_4bit=False, load_in_16bit=True"}, UNQUANTISED),
        ({"load": "full_finetuning=True"}, UNQUANTISED),
        ({"base": "'unsloth/gpt-oss-20b-BF16'"}, UNQUANTISED),
        ({"load": "load_in_16bit=True"}, None),
        ({"load": "**options"}, None),
    ],
)
def test_unsloth_loads_in_four_bits_unless_told_otherwise(pieces, expected):
    record = read(unsloth_script(**pieces))
    assert record.trainer.value == "Unsloth"
    assert (record.precision and record.precision.value) == expected


@pytest.mark.parametrize(
    ("base", "length", "expected"),
    [
        (
            "unsloth/tinyllama-bnb-4bit",
            5120,
            RopeScaling(parameters={"rope_type": "linear", "factor": 2.5}, length=5120),
        ),
        ("unsloth/tinyllama-bnb-4bit", 2048, None),
        ("unsloth/Llama-3.1-8B", 200_000, None),
        ("unsloth/gemma-3-4b-it", 16384, None),
    ],
)
def test_unsloth_stretches_only_a_short_context(base, length, expected):
    rope = read(unsloth_script(base=repr(base), load=f"max_seq_length={length}")).rope
    assert (rope and rope.value) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", None),
        ("resize='max'", Resize(filter="lanczos")),
        ("resize=(448, 224)", Resize(size=(448, 224), filter="lanczos")),
        ("resize=768, resize_dimension='max'", Resize(max_side=768, side="longer", filter="lanczos")),
    ],
)
def test_unsloths_collator_says_how_images_were_resized(arguments, expected):
    collator = f"data_collator=UnslothVisionDataCollator(model, tokenizer, {arguments})"
    resize = read(unsloth_script(trainer=collator)).resize
    assert (resize and resize.value) == expected


CHATS = "rows.map(lambda row: {'messages': [dict(role='user', content=row['q'])]})"
PAIRS = "rows.map(lambda row: {'prompt': 'Q: ' + row['q'], 'completion': row['a']})"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ({"rows": CHATS}, "all"),
        ({"rows": CHATS, "config": "assistant_only_loss=True"}, "answers"),
        ({"rows": CHATS, "trainer": "data_collator=DataCollatorForCompletionOnlyLM('A:')"}, "answers"),
        ({"rows": CHATS, "trainer": "data_collator=helpers.collate"}, None),
        ({"rows": PAIRS}, "answers"),
        ({"rows": PAIRS, "config": "completion_only_loss=False"}, "all"),
        ({"rows": "rows"}, None),  # It depends on which columns the file has.
    ],
)
def test_which_tokens_trl_scored(pieces, expected):
    assert read(script("rows = load_dataset('me/rows', split='train')", **pieces)).loss.value.tokens == expected


def test_the_loss_has_trls_defaults_and_not_unsloths():
    assert read(script()).loss.value == LossSettings(eval_batch_size=8, max_length=1024, packing=False)
    code = unsloth_script(load="max_seq_length=512", config="packing=True", after="train_on_responses_only(trainer)")
    assert read(code).loss.value == LossSettings(tokens="answers", max_length=512, packing=True)
