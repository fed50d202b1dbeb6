"""ms-swift's grounding tags. The expected texts in swift_grounding.json are what ms-swift 4.6.0 encoded."""

import json
import random
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image as Pillow

from llmctl import RequestError
from llmctl.data.examples import ReadingVersion
from llmctl.data.grounding import for_model
from llmctl.data.layouts import example_of
from llmctl.prompts.boxes import BoxStyle
from llmctl.remote import codec
from support.cli import invoke
from support.folders import plan_for, write_json
from support.vision import data_url, picture

CASES = json.loads(Path(__file__).with_name("swift_grounding.json").read_bytes())
PATCH_SIZES = {"qwen2.5-vl": 14, "qwen3-vl": 16, "qwen3.5": 16}  # The real models'.
CAT = {"ref": ["cat"], "bbox": [[10, 8, 30, 16]]}


def blank_photo(width, height, orientation=1):
    exif = Pillow.Exif()
    exif[0x112] = orientation
    return data_url(Pillow.new("L", (width, height)), "JPEG", exif=exif)


def with_real_patches(base, name, folder):
    """Returns a copy of a tiny base that is only good for planning: its files name the real model's size of patch."""
    shutil.copytree(base, folder)
    if patch_size := PATCH_SIZES.get(name):
        config = json.loads((folder / "config.json").read_bytes())
        config["vision_config"]["patch_size"] = patch_size
        write_json(folder / "config.json", config)
        settings = json.loads((folder / "preprocessor_config.json").read_bytes())
        write_json(folder / "preprocessor_config.json", settings | {"patch_size": patch_size})
    return folder


def row_of(question="<image>Find <ref-object>.", answer="<bbox>", **fields):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": [data_url(picture())], "objects": CAT} | fields


def texts_of(example):
    contents = [message["content"] for message in example.request.messages]
    texts = [
        each if isinstance(each, str) else "".join(part.get("text", "<image>") for part in each) for each in contents
    ]
    return [*texts, example.reference]


@pytest.mark.parametrize("case", CASES["models"], ids=lambda case: f"{case['model']} {case['args']}")
def test_tags_are_filled_as_ms_swift_fills_them(seeing, tmp_path, case):
    base, lora = seeing(case["model"])
    run = shutil.copytree(lora, tmp_path / "run")
    write_json(run / "args.json", {"swift_version": "4.6.0", "template": case["template"]} | case["args"])
    plan = plan_for(run, model=with_real_patches(base, case["model"], tmp_path / "base"))
    style = plan.models["run"].prompt.images.boxes
    assert codec.decode(codec.encode(style)) == BoxStyle.from_json(json.loads(json.dumps(asdict(style)))) == style
    for row, expected in zip(CASES["rows"], case["texts"], strict=True):
        example = example_of(row | {"images": [blank_photo(*image) for image in row["images"]]})
        assert texts_of(for_model(example, style)) == expected


def test_a_box_inside_json_is_a_list_unless_the_format_was_recorded():
    example = example_of(row_of(answer='{"bbox_2d": <bbox>}'))
    guessed = for_model(example, BoxStyle(format="qwen", is_format_guessed=True))
    assert json.loads(guessed.reference) == {"bbox_2d": [250, 250, 750, 500]}
    assert guessed.has_caveat("box_format_guessed")
    assert "<|box_start|>" in for_model(example, BoxStyle(format="qwen")).reference


def test_a_call_and_a_cell_of_json_are_filled():
    row = row_of(objects=json.dumps({"ref": ["OK"], "bbox": [[20, 8]]}))
    call = {"type": "function", "function": {"name": "click", "arguments": {"at": "<bbox>"}}}
    row["messages"][1] = {"role": "assistant", "content": "", "tool_calls": [call]}
    example = for_model(example_of(row), BoxStyle())
    assert example.answer.calls == ({"name": "click", "arguments": {"at": "[(500,250)]"}},)
    assert example.reading == ReadingVersion.FOURTH


def test_tags_and_objects_each_mean_nothing_alone():
    plain = example_of(row_of("<image>What?", "A cat.", objects={"category": [3], "bbox": "x"}))
    unfilled = example_of(row_of(objects=None))
    assert (plain.grounding, plain.keys.unused, plain.reading) == (None, ("objects",), ReadingVersion.FIRST)
    assert for_model(unfilled, BoxStyle()).reference == "<bbox>"


def test_boxes_are_not_sent_to_a_model_whose_coordinates_are_unknown():
    with pytest.raises(RequestError) as raised:
        for_model(example_of(row_of()), None)
    assert raised.value.code == "images_unsupported"


@pytest.mark.parametrize(
    ("objects", "named"),
    [
        ([[1, 2, 3, 4]], '"objects"'),
        ("{broken", '"objects"'),
        ({"boxes": []}, '"objects"'),
        (CAT | {"ref": "cat"}, "objects.ref"),
        (CAT | {"ref": [1]}, "objects.ref"),
        (CAT | {"bbox": [1, 2, 3, 4]}, "objects.bbox[0]"),
        (CAT | {"bbox": [[1, 2], [1, 2, 3]]}, "objects.bbox[1]"),
        (CAT | {"bbox": [["1", 2]]}, "objects.bbox[0]"),
        (CAT | {"bbox": [[float("nan"), 2]]}, "objects.bbox[0]"),
        (CAT | {"bbox_type": "norm1000"}, "objects.bbox_type"),
        (CAT | {"image_id": [1]}, "objects.image_id"),
    ],
)
def test_malformed_objects_fail_their_row(objects, named):
    with pytest.raises(RequestError) as raised:
        example_of(row_of(objects=objects))
    assert raised.value.code == "invalid_row" and named in raised.value.message


def test_any_objects_are_filled_or_refused():
    rng = random.Random(0)
    junk = [None, True, -1, 0, 0.5, 10**400, float("inf"), "", "norm1", {}, [], [0], ["a"], [[0, 1]], [[1e308, 1]]]
    row = row_of()
    refused = 0
    for _ in range(500):
        objects = CAT | {key: rng.choice(junk) for key in rng.sample(["ref", "bbox", "bbox_type", "image_id"], 2)}
        try:
            assert for_model(example_of(row | {"objects": objects}), BoxStyle(in_pixels=True)).reference
        except RequestError as error:
            refused += error.code == "invalid_row"
    assert 100 < refused < 500


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_a_batch_answers_as_if_the_boxes_were_written_out(seeing, tmp_path):
    written = row_of("<image>What is <|box_start|>(250,250),(750,500)<|box_end|>?", "x", objects=None)
    rows = [row_of("<image>What is <bbox>?", "<ref-object>"), written, row_of(objects={"bbox": [[1]]})]
    options = ["-i", write_rows(tmp_path / "rows.jsonl", rows), "-o", tmp_path / "out.jsonl", "--max-tokens", "4"]
    invoke("generate", "-a", seeing("qwen3-vl")[1], *options, "--temperature", "0")
    tagged, by_hand, malformed = read_lines(tmp_path / "out.jsonl")
    assert [tagged["generation"][key] for key in ("text", "usage")] == [
        by_hand["generation"][key] for key in ("text", "usage")
    ]
    assert tagged["messages"] == rows[0]["messages"] and malformed["error"]["code"] == "invalid_row"


def test_compare_gives_each_model_its_own_reference(seeing, tmp_path):
    runs = []
    for name, norm_bbox in [("thousandths", None), ("pixels", "none")]:
        runs += ["-a", shutil.copytree(seeing("qwen3-vl")[1], tmp_path / name)]
        args = {"swift_version": "4.6.0", "template": "qwen3_vl", "norm_bbox": norm_bbox}
        write_json(tmp_path / name / "args.json", args | {"system": name})
    rows = write_rows(tmp_path / "rows.jsonl", [row_of()])
    done = invoke("compare", *runs, "-i", rows, "--max-tokens", "2", "--rows", tmp_path / "out.jsonl")
    assert done.returncode == 0, done.stderr
    references = {line["model"]: line["reference"] for line in read_lines(tmp_path / "out.jsonl")}
    assert references["thousandths"] == "<|box_start|>(250,250),(750,500)<|box_end|>"
    assert references["pixels"] == "<|box_start|>(10,8),(30,16)<|box_end|>"
