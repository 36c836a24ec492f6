"""`sennit chat` gives `predict`'s answers, to a pipe and to a terminal."""

import io
import logging
import os
import select
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

import sennit
from sennit.errors import without_controls
from tests.helpers import classify_config, language_config, picture, refused, write_chats

SHORT = "task.max_new_tokens=12"


def tuned(model, folder):
    config = language_config("sft", model, write_chats(folder / "chats.jsonl"), output=folder / "run", data__val=None)
    return sennit.train(config, "trainer.steps=1", "optimizer.lr=1e-9").path


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    return tuned(models.qwen2, tmp_path_factory.mktemp("chat"))


@pytest.fixture
def piped(cli, monkeypatch):
    def talk(text, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return cli("chat", *arguments)

    return talk


def predicted(run, questions, *overrides, system=None, images=()):
    """Returns `predict`'s answer to each question, after the earlier ones."""
    predictor, messages = sennit.load(run, *overrides), [{"role": "system", "content": system}] if system else []
    for question in questions:
        messages.append({"role": "user", "content": question})
        (result,) = predictor.predict([{"messages": messages, "images": list(images)}])
        messages.append({"role": "assistant", "content": result["response"]})
    return [message["content"] for message in messages if message["role"] == "assistant"]


def printed(answers):
    return "".join(f"{without_controls(answer)}\n" for answer in answers)


def test_piped_lines_get_the_answers_of_predict(run, piped):
    lines = "hello\n\nwhy \\\nred\r\n/clear\nwhy \\\nred\n//cat\n/exit\nnever read\n"
    status, out, _ = piped(lines, run, SHORT, "--system", "be good")
    first = predicted(run, ["hello", "why \nred"], SHORT, system="be good")
    second = predicted(run, ["why \nred", "/cat"], SHORT, system="be good")
    assert first[1] != second[0]
    assert (status, out) == (0, printed(first + second))


@pytest.mark.parametrize("beams", [1, 2])
def test_the_pieces_of_an_answer_add_up_to_it(run, beams):
    chat, pieces = sennit.chat(run, "task.max_new_tokens=40", f"task.num_beams={beams}"), []
    result = chat.ask("what is the cat", on_text=pieces.append)
    assert "".join(pieces) == result["response"]
    assert (len(pieces) > 1) == (beams == 1)
    assert sennit.load(run, "task.max_new_tokens=40", f"task.num_beams={beams}").predict([chat.row])[0].items() >= (
        result.items()
    )


def test_an_answer_cannot_steer_the_terminal_and_keeps_its_links(run, cli, monkeypatch):
    backend, tokens = sennit.load(run).fields["chat"].tokenizer.whole, []

    class Question(io.StringIO):
        def readline(self):
            tokens[:] = backend.encode("\x1b]0;t\x07\x9b2J\r é🙂 https://a.example/?q=1<|im_end|>").ids
            return super().readline()

    def dictate(module, arguments, output):
        if tokens and getattr(module, "out_features", 0) >= backend.get_vocab_size():
            output[..., tokens.pop(0)] += 1e4

    monkeypatch.setattr(sys, "stdin", Question("hello\n"))
    with torch.nn.modules.module.register_module_forward_hook(dictate):
        _, out, _ = cli("chat", run)
    assert out == "\\x1b]0;t\\x07\\x9b2J\\r é🙂 https://a.example/?q=1\n"


def test_images_stay_in_the_history(models, tmp_path, piped):
    run, red, blue = tuned(models.llava, tmp_path), picture("red one.png", (255, 0, 0)), picture("b.png", (0, 0, 255))
    status, out, _ = piped(f"/image '{red}'\nwhat\nwhy\n", run, SHORT, "--image", blue)
    assert (status, out) == (0, printed(predicted(run, ["what", "why"], SHORT, images=[blue, red])))
    assert out != printed(predicted(run, ["what", "why"], SHORT))
    status, out, err = piped("/image gone.png\nwhat\n", run)
    assert (status, out) == (1, "")
    assert "gone.png" in err


def test_what_cannot_be_done_is_refused(run, memes, piped):
    status, _, err = piped("hello\n", run, "--image", picture("a.png"))
    assert status == 1
    assert "takes no images" in err
    status, _, err = piped("/claer\n", run)
    assert status == 2
    assert "/clear" in err
    classifier = sennit.train(classify_config(memes, trainer__steps=1, data__val=None))
    assert "`classify` cannot chat" in refused("model-unfit", sennit.chat, classifier).message


def test_a_history_past_the_models_length_loses_its_start(models, tmp_path, caplog):
    run = tuned(models.gpt2, tmp_path)
    chat, questions = sennit.chat(run, SHORT, system="be good"), [f"{number}" * 70 for number in range(4)]
    with caplog.at_level(logging.INFO, "sennit"):
        answers = [chat.ask(question)["response"] for question in questions]
    assert "forgets the earliest" in caplog.text
    before = chat.row
    kept = [message["content"] for message in before["messages"] if message["role"] != "assistant"]
    assert kept[0] == "be good"
    assert questions[0] not in kept
    assert sennit.load(run, SHORT).predict([before])[0]["response"] == answers[-1]
    refused("chat-truncated", chat.ask, "7" * 300)
    assert chat.row == before
    assert sennit.chat(run).ask("7" * 220)["stopped"] is False


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_in_a_terminal_an_error_and_ctrl_c_keep_the_session_and_ctrl_d_leaves(run):
    ours, theirs = os.openpty()
    # A penalty below 1 rewards repetition, so the answer does not end.
    command = [sys.executable, "-m", "sennit", "chat", run, "task.max_new_tokens=30000", "task.repetition_penalty=0.1"]
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs, preexec_fn=hear_ctrl_c)

    def read_until(descriptor, wanted):
        seen = b""
        while wanted not in seen or not seen:
            assert select.select([descriptor], [], [], 180)[0], seen
            seen += os.read(descriptor, 4096)

    try:
        read_until(ours, b"> ")
        os.write(ours, b"/image a.png\n")
        read_until(ours, b"takes no images")
        for _ in range(2):
            os.write(ours, b"hello\n")
            read_until(process.stdout.fileno(), b"")
            process.send_signal(signal.SIGINT)
            read_until(ours, b"Stopped")
            read_until(process.stdout.fileno(), b"\n")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.communicate()
        os.close(ours)
        os.close(theirs)
