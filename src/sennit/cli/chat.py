"""The `chat` command. Answers go to standard output, and all else to standard error."""

import io
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sennit.cli.app import Device, Overrides, Precision, TaskName, Trust, app
from sennit.errors import ConfigError, SennitError, announce, log, without_controls

if TYPE_CHECKING:
    from sennit.api.chatting import Chat

_HELP = "/image FILE shows an image with the next message, /clear forgets the history, and /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)


@app.command(epilog='Example: sennit chat runs/dolly-lora --system "Be brief." task.temperature=0.7')
def chat(
    run: Annotated[Path, typer.Argument(help="A run folder, a model folder, or a chat model's hub name or folder.")],
    overrides: Overrides = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    images: Annotated[
        list[str] | None, typer.Option("--image", help="An image for the first message. It may be repeated.")
    ] = None,
    task: TaskName = None,
    device: Device = "auto",
    precision: Precision = "auto",
    trust_code: Trust = False,
) -> None:
    """Talk to a tuned model. Each line is a message, typed or piped, and a backslash at its end continues it.

    /image FILE shows an image with the next message, /clear forgets the history, and /exit or Ctrl-D leaves.
    Ctrl-C stops an answer.
    """
    from sennit.api import chatting

    conversation = chatting.chat(
        run, *overrides or (), system=system, task=task, device=device, precision=precision, trust_code=trust_code
    )
    session = _Session(conversation)
    for image in images or ():
        session.attach(image)
    session.run()


class _Session:
    def __init__(self, conversation: "Chat") -> None:
        self._conversation, self._is_typed = conversation, sys.stdin.isatty()
        self._images: list[str] = []
        """They wait for the next message."""

    def attach(self, image: str) -> None:
        self._conversation.check_image(image)
        self._images.append(image)

    def run(self) -> None:
        """An error ends piped input, whose later lines may rest on the one that failed. A person can try again."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        if self._is_typed:
            with suppress(ImportError):
                import readline  # noqa: F401 - it gives `input` its line editing
            log.info("%s Ctrl-C stops an answer.", _HELP)
        while (line := self._read()) is not None and line not in ("/exit", "/quit"):
            try:
                self._handle(line)
            except SennitError as error:
                if not self._is_typed:
                    raise
                for finding in error.findings:
                    announce(finding)
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                log.info("Stopped. The history holds neither that message nor its answer.")
        if self._images:
            log.warning("No message followed the last image, so the model has not seen it.")

    def _read(self) -> str | None:
        """Returns the next message, or None at the end of the input."""
        lines: list[str] = []
        try:
            while (line := self._read_line("... " if lines else "> ")).endswith("\\"):
                lines.append(line[:-1])
        except (EOFError, KeyboardInterrupt) as ending:
            if self._is_typed:
                print(file=sys.stderr)
                return None
            if isinstance(ending, KeyboardInterrupt):
                raise
            return "\n".join(lines).strip() or None
        return "\n".join([*lines, line]).strip()

    def _read_line(self, prompt: str) -> str:
        if self._is_typed and sys.stdout.isatty():
            return input(prompt)
        if self._is_typed:
            print(prompt, end="", file=sys.stderr, flush=True)
        return input().removesuffix("\r")

    def _handle(self, line: str) -> None:
        command = _COMMAND.fullmatch(line)
        match command.groups() if command else None:
            case None:
                if line:
                    self._ask(line[1:] if line.startswith("//") else line)
            case ("clear", None):
                self._conversation.clear()
                self._images = []
                log.info("The history is cleared.")
            case ("help", None):
                log.info("%s", _HELP)
            case ("image", str(file)):
                self.attach(str(Path(file.strip("'\"")).expanduser()) if "://" not in file else file)
            case _:
                fix = f"{_HELP} A message that begins with a slash takes a second one."
                raise ConfigError("chat-command", f"{line.split()[0]} is no command in this form.", fix)

    def _ask(self, text: str) -> None:
        pieces: list[str] = []

        def write(piece: str) -> None:
            pieces.append(piece)
            print(without_controls(piece), end="", flush=True)

        try:
            result = self._conversation.ask(text, self._images, write)
        except BaseException:
            if pieces:
                print(flush=True)
            raise
        print(flush=True)
        self._images = []
        if not result.get("stopped", True):
            log.info("The answer is cut off, at task.max_new_tokens or at the model's length.")
