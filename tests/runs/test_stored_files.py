import csv
import gzip

import pytest

import mtrl
from mtrl import UsageError
from mtrl.comparison import report
from mtrl.config.commands import TrainConfig
from mtrl.files.documents import read_yaml
from mtrl.runs.launch import stored_keys

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
WIDE = "".join(f"a{n}: 1\n" for n in range(10_001))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "aliases expand"),
        (WIDE, "more than 10,000 keys"),
        ("a: &a [*a]", "not valid YAML"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine"),
    ],
    ids=["aliases", "keys", "cycle", "nesting", "object"],
)
def test_yaml_cannot_blow_up_or_run_code(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_a_registry_file_reads_as_people_save_it(tmp_path):
    text = "version: 1\r\nbundles:\r\n  test/saved:\r\n    description: Zoé\r\n    rubric:\r\n"
    text += "      a: {score: 'm:f', per: turn}\r\n"
    (tmp_path / "a.yaml.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    mtrl.register(tmp_path / "a.yaml.gz")
    assert mtrl.registry.BUNDLES["test/saved"].description == "Zoé"


def test_options_that_hold_secrets_are_not_stored():
    options = {
        "api_key": "s",
        "max_tokens": 1,
        "config": {"headers": {"Authorization": "s"}, "hf_token": "s"},
    }
    assert stored_keys(TrainConfig(options=options))["options"] == {
        "api_key": "REDACTED",
        "max_tokens": 1,
        "config": {"headers": {"Authorization": "REDACTED"}, "hf_token": "REDACTED"},
    }


def test_a_csv_cell_cannot_become_a_formula(monkeypatch):
    monkeypatch.setattr(report, "_against_first", lambda *_: None)
    figures = dict.fromkeys(report._CSV_FIGURES, -1)
    rows = csv.reader(report._csv({"trainers": {"=cmd()": figures, "grpo": figures}}).splitlines())
    assert [row[0] for row in rows] == ["trainer", "'=cmd()", "grpo"]
