import copy
import json
import re
from pathlib import Path

import pytest

from ctvlp.errors import ReportError
from ctvlp.reports import CT_RATE_FINDINGS, Vocabulary, parse_report

GERMAN = """
cues:
  negation_before: [kein*, no]
findings:
  Pleuraerguss: {terms: ["*erguss"]}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "words.yaml").write_text(text, encoding)
        return Vocabulary.load(tmp_path / "words.yaml")

    return write_and_load


def test_the_default_organs():
    vocabulary = Vocabulary.default()
    assert vocabulary.organs == ("lung", "heart", "esophagus", "aorta")
    assert [name for name in CT_RATE_FINDINGS if not vocabulary.organ_of(name)] == [
        "Medical material",
        "Lymphadenopathy",
    ]
    for name in ["calcification", "Ground glass opacity", "SPICULATION", "Malignancy", "Lobulation"]:
        assert vocabulary.organ_of(name) == "lung"
    assert not vocabulary.knows("Gout")
    assert vocabulary.organ_of("Gout") is None


def test_it_survives_json_and_copying(load):
    for vocabulary in (Vocabulary.default(), load(GERMAN)):
        assert Vocabulary.from_dict(json.loads(json.dumps(vocabulary.to_dict()))) == vocabulary
        assert copy.deepcopy(vocabulary) == vocabulary
    assert load(GERMAN) != Vocabulary.default()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_replaces_the_default(load, encoding):
    vocabulary = load(GERMAN, encoding)
    assert not vocabulary.knows("Emphysema")
    for text, present in [("Großer Winkelerguss.", True), ("Keinen Erguss.", False), ("No Erguss.", False)]:
        report = parse_report(text, ["Pleuraerguss"], vocabulary)
        assert (report.recognised, report.findings["Pleuraerguss"].present) == (True, present)


def test_the_example_in_the_manual_extends_the_default(load):
    manual = (Path(__file__).parents[2] / "docs" / "data" / "reports.md").read_text()
    vocabulary = load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL).group(1))
    text = "Fatty liver. Bullae. Devoid of effusion. Small lymph nodes. Cardiomegaly."
    names = ["Hepatic steatosis", "Emphysema", "Pleural effusion", "Lymphadenopathy", "Cardiomegaly"]
    report = parse_report(text, names, vocabulary)
    assert [finding.present for finding in report.findings.values()] == [True, True, False, False, True]
    assert report.organs["liver"] == "Fatty liver."
    assert [found.present for found in parse_report(text, names).findings.values()] == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings by name"),
        ("findings: {Cyst: {terms: [cyst]}}", "no negation cue.*extends: default"),
        ("extends: default\nfinding: {}", "Did you mean 'findings'"),
        ("extends: default\nformat_version: 2", "newer ctvlp"),
        ("extends: other.yaml", "must be 'default'"),
        ("extends: default\nfindings: {Cyst: {terms: cyst}}", "findings.Cyst.terms: .*must be a valid list"),
        ("extends: default\nfindings: {Cyst: {organ: livre}}", "'livre', which is not defined"),
        ("extends: default\nfindings: {Cyst: {rules: [{sites: [liver]}]}}", "has no terms"),
        ("extends: default\nfindings: {Cyst: {terms: ['cy*st']}}", "start or end only"),
        ("extends: default\nfindings: {Cyst: {terms: ['cysts?']}}", "not a regular expression"),
        ("extends: default\nfindings: {Cyst: {aliases: [emphysema]}}", "names both"),
        ("extends: default\nfindings:\n  Cyst: {}\n  Cyst: {}", "line 4: 'Cyst' is given twice"),
        ("extends: default\nfindings:\n  Cyst: {terms: [*cyst]}", "line 3.*quote text"),
        ("extends: default\nburden: {severity: {vast: lots}}", "burden.severity.vast: cannot be 'lots'"),
    ],
)
def test_a_bad_file_is_refused_by_name(load, text, message):
    with pytest.raises(ReportError, match=rf"words\.yaml: .*{message}"):
        load(text)


def test_an_unreadable_file_is_refused(load, tmp_path):
    with pytest.raises(ReportError, match="cannot be read"):
        parse_report("Normal.", vocabulary=tmp_path / "missing.yaml")
    with pytest.raises(ReportError, match="UTF-8"):
        load("findings: {Ödem: {}}", "cp1252")
