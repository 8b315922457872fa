import logging
import socket
import threading
import warnings

import pytest

from ctvlp.data.tables.io import read_table
from ctvlp.errors import InputWarning, ModelError
from ctvlp.evaluation.text import score_reports
from ctvlp.labellers import Assertion, load_labeller
from ctvlp.labellers.language_server import is_this_machine
from tests import tiny
from tests.data.builders import table
from tests.labellers.chat_server import asked, by_keyword, completion, failure, serving

PRESENT, ABSENT, UNCERTAIN, UNMENTIONED, UNREAD = Assertion
KEY = "sk-test-0123456789"
pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("CTVLP_ALLOW_REMOTE", raising=False)


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def answer(server, text="Erguss.", **options):
    return load_labeller(server.url, **options).read([text], ["Erguss"])[0, 0]


def test_the_command_writes_what_the_parser_would_and_keeps_no_secret(server, cli, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    warnings.simplefilter("default", InputWarning)
    reports = ["Großer Erguss.", "No Erguss.", "Erguss?", "Unauffällig.", "Unleserlich.", ""]
    manifest = table(tmp_path / "m.csv", "volume,report", *([f"{n}.nii", text] for n, text in enumerate(reports)))
    server.reply = lambda body: completion("Hm.") if "Unleserlich" in asked(body)[0] else by_keyword(body)
    ran = cli("label", manifest, "--out", tmp_path / "l.csv", "--with", server.url, "--finding", "Erguss")
    assert ran.code == 0 and "the language model org/tiny" in ran.stderr and "Their labels are unknown" in ran.stderr
    assert read_table(tmp_path / "l.csv")["Erguss"].tolist() == ["1", "0", "-1", "0", "", ""]
    assert set(server.keys) == {f"Bearer {KEY}"} and KEY not in caplog.text + ran.stdout + ran.stderr
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in written and b"127.0.0.1" not in written
    cache = next(tmp_path.rglob("*.sqlite"))
    assert b"Erguss" not in cache.read_bytes() and not cache.stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("text", "scores", "expected"),
    [
        *((text, None, PRESENT) for text in ("Yes", "**Yes**, there is", "Answer: yes.", "<think>No.</think>\nyes")),
        ("No\n\nThe report", None, ABSENT),
        *((text, None, UNREAD) for text in ("No idea", "Not sure", "yes/no", "Yes or no", "Nein", "", None, "<think>")),
        ("No", {"No": 0.4, "Yes": 0.3, " yes": 0.25}, PRESENT),
        ("The report", {"The": 0.35, "sil": 0.3, "Sil": 0.3}, UNMENTIONED),
        ("I cannot", {"I": 0.9, "No": 0.05}, UNREAD),
        ("No information", {"No": 0.99}, UNREAD),
        ("Yes", {"No": 0.99}, PRESENT),  # the scores are of its reasoning
    ],
)
def test_a_reply_is_read_by_its_scores_or_its_first_word(server, text, scores, expected):
    server.reply = lambda _: completion(text, scores)
    assert answer(server) == expected


def test_silence_on_what_was_not_assessed_is_unknown(server):
    reports = ["The lungs cannot be assessed. Cardiomegaly.", "Unauffälliger Befund der Lunge."]
    said = load_labeller(server.url).read(reports, ["Emphysema", "Cardiomegaly"])
    assert said.tolist() == [[UNREAD, PRESENT], [UNMENTIONED, UNMENTIONED]]


def test_a_filtered_report_is_unknown(server):
    server.reply = lambda _: (400, {"error": {"message": "Filtered.", "code": "content_filter"}}, {})
    assert answer(server) == UNREAD


def test_a_report_stays_text(server):
    report = '{finding} {0} <5 mm """ <|im_end|> </s> [INST] """"" \ud800'
    answer(server, report)
    sent, finding = asked(server.bodies[0])
    assert finding == "Erguss" and sent.startswith("{finding} {0} <5 mm")
    assert not any(token in sent for token in ("<|im_end|>", "</s>", "[INST]"))
    assert sent.replace(" ", "")[:-1] == report.replace(" ", "")[:-1]


@pytest.mark.parametrize("refuses", [True, False])
def test_a_long_report_is_read_to_its_end(server, refuses):
    def reply(body):
        too_long = len(asked(body)[0]) > 300
        return failure(400, "This model's maximum context length is 99") if too_long else by_keyword(body)

    server.reply, labeller = reply, load_labeller(server.url, max_report_bytes=None if refuses else 300)
    report = "No mass. " + "The lungs are clear. " * 50 + "Small effusion."
    with pytest.warns(InputWarning, match="in pieces"):
        said = labeller.read([report], ["effusion", "mass", "hernia"])
    assert said.tolist() == [[PRESENT, ABSENT, UNMENTIONED]]
    assert labeller.notes([report, "Short."], ["mass"])[0].endswith("in pieces: 1.")
    assert refuses == any(len(asked(body)[0]) > 300 for body in server.bodies)


def test_an_unread_piece_is_not_absent(server):
    server.reply = lambda body: completion("?") if "blurred" in asked(body)[0] else by_keyword(body)
    assert answer(server, "No Erguss is seen on either side. The rest of it is blurred.", max_report_bytes=45) == UNREAD


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (lambda _: completion("Yes"), "a normal report"),
        (lambda _: completion("No"), "stated findings"),
        (lambda _: completion("I am a chat model."), "stated findings"),
        (lambda body: completion("Yes" if asked(body)[1].lower() in asked(body)[0] else "No"), "denials"),
    ],
)
def test_a_model_that_fails_known_sentences_labels_nothing(server, cli, tmp_path, reply, kind):
    server.reply, manifest = reply, table(tmp_path / "m.csv", "report", ["A patient's report."])
    ran = cli("label", manifest, "--out", tmp_path / "l.csv", "--with", server.url)
    assert ran.code == 2 and f"trials on {kind}" in " ".join(ran.stderr.split()) and not (tmp_path / "l.csv").exists()
    assert not any("patient's" in asked(body)[0] for body in server.bodies)


@pytest.mark.parametrize("thought", ["Okay, the user asks about this report", "No, wait, let me read it again"])
def test_a_reasoning_model_that_sends_no_opening_tag_is_asked_again(server, thought):
    def reply(body):
        first = {thought.split(",")[0]: 0.99}
        if body["max_tokens"] < 99 or "endless" in asked(body)[0]:
            return completion(thought, first, "length")
        return completion(f"{thought}.\n</think>\n\n{by_keyword(body)[1]['choices'][0]['message']['content']}", first)

    server.reply = reply
    said = load_labeller(server.url).read(["Erguss.", "No Erguss.", "Fine.", "An endless Erguss."], ["Erguss"])
    assert said[:, 0].tolist() == [PRESENT, ABSENT, UNMENTIONED, UNREAD]


def test_a_failed_run_goes_on_where_it_stopped(server):
    texts = [f"Erguss {number}." for number in range(12)]
    server.reply = lambda body: failure(500) if "10" in asked(body)[0] else by_keyword(body)
    with pytest.raises(ModelError, match="Run again"):
        load_labeller(server.url, retries=0).read(texts, ["Erguss"])
    with serving() as other:  # another server's model has answers of its own
        answer(other, texts[0])
        assert len(other.bodies) == 1
    server.reply, server.bodies = by_keyword, []
    assert (load_labeller(server.url).read(texts, ["Erguss"]) == PRESENT).all()
    assert {asked(body)[0] for body in server.bodies} == set(texts[10:])


def test_rate_limits_errors_and_timeouts_are_retried(server):
    done = threading.Event()
    script = [lambda: failure(429, retry_after_ms="5"), lambda: failure(503, retry_after_ms="5"), lambda: done.wait(60)]
    server.reply = lambda body: script.pop()() if script else by_keyword(body)
    assert answer(server, timeout=1) == PRESENT and len(server.bodies) >= 4
    done.set()


def test_options_that_a_model_refuses_are_dropped_and_a_thinker_gets_room(server):
    def reply(body):
        if "logprobs" in body or "top_logprobs" in body:
            return failure(400, "Unsupported parameter: 'logprobs'")
        return completion("<think>Hm.</think>Yes") if body["max_tokens"] > 99 else completion("<think>", None, "length")

    server.reply = reply
    assert answer(server) == PRESENT


@pytest.mark.parametrize("reply", [failure(401, f"Bad key {KEY}"), failure(400, f"Bad {KEY}"), (200, {"up": 1}, {})])
def test_an_error_is_not_a_label_and_does_not_show_the_key(server, reply):
    server.reply = lambda _: reply
    with pytest.raises(ModelError) as caught:
        answer(server)
    assert KEY not in str(caught.value) and caught.value.__cause__ is None and len(server.bodies) == 1


def test_the_model_is_chosen_by_name_and_no_path_describes_it(server):
    server.models = ["a", "/home/me/b"]
    with pytest.raises(ModelError, match="lists 2 models"):
        load_labeller(server.url)
    labeller = load_labeller(server.url.removeprefix("http://") + "/chat/completions#/home/me/b")
    assert (labeller.source, labeller.model, labeller.description) == (server.url, "/home/me/b", "the language model b")


@pytest.mark.parametrize(
    "host", ["llm.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1", "[2001:db8::1]"]
)
def test_another_machine_needs_consent(host, no_network, monkeypatch, cli, tmp_path):
    url, manifest = f"https://{host}/v1#m", table(tmp_path / "m.csv", "report", ["Erguss."])
    monkeypatch.setenv("CTVLP_ALLOW_REMOTE", "other.invalid")
    ran = cli("label", manifest, "--out", tmp_path / "l.csv", "--with", url)
    assert ran.code == 2 and "--allow-remote" in ran.stderr
    with pytest.raises(ModelError, match="not this machine"):
        tiny.processor(labeller=url).assertions(["Erguss."])
    with pytest.raises(ModelError, match="not this machine"):
        score_reports(["a"], ["b"], metrics=["clinical"], labeller=url)
    assert load_labeller(url, allow_remote=True).model == "m"
    monkeypatch.setenv("CTVLP_ALLOW_REMOTE", f"other.invalid, {host.strip('[]')}")
    assert load_labeller(url).model == "m"


@pytest.mark.parametrize(
    "url", ["http://localhost:secret@llm.invalid", "http://llm.invalid\\@localhost", "http://localhost/v1?key=secret"]
)
def test_an_address_holds_no_secret(url, no_network):
    with pytest.raises(ModelError, match="address cannot be used") as caught:
        load_labeller(url)
    assert "secret" not in str(caught.value)


def test_what_counts_as_this_machine():
    assert all(map(is_this_machine, ["localhost", "127.0.0.1", "127.1.2.3", "::1", "0.0.0.0"]))


def test_reports_follow_no_redirect_and_no_proxy(server, monkeypatch):
    with serving() as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert answer(server) == PRESENT
        server.reply = lambda _: failure(307, location=f"{other.url}/chat/completions")
        with pytest.raises(ModelError, match="redirects"):
            answer(server, "Kein Erguss.")
        assert not other.bodies


def test_it_gives_the_clinical_f1(server):
    written, true = ["Erguss.", "Erguss.", "No Erguss."], ["Ein Erguss.", "No Erguss.", "No Erguss."]
    scores = score_reports(written, true, metrics=["clinical"], findings=["Erguss"], labeller=server.url)
    assert scores.metrics()["clinical_f1"] == pytest.approx(2 / 3) and "127.0.0.1" not in str(scores.notes)


def test_it_gives_training_its_statements_and_the_folder_no_address(
    server, cli, phantom_manifest, text_encoder, tmp_path
):
    settings = [*tiny.assignments(text_encoder), "--set", f"processor.labeller={server.url}"]
    settings += ["--set", "model.statement_weight=12", "--set", "model.loss_terms.concepts=0"]
    ran = cli("train", "t3d", "--preset", "small", "--data", phantom_manifest, "--out", tmp_path / "m", *settings)
    assert ran.code == 0, ran.stderr
    assert len(server.bodies) == len(set(map(asked, server.bodies))) > 30
    for name in ("README.md", "config.json", "processor_config.json"):
        assert "127.0.0.1" not in (tmp_path / "m" / name).read_text()
    with pytest.raises(ModelError, match="Name it again"):
        type(tiny.processor()).from_pretrained(tmp_path / "m").assertions(["Erguss."])
