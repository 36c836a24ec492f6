"""Turns conversations into tokens: the samples that train their answers, and the prompts that ask for one."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tokenizers
import xxhash

from sennit.data.fields.base import Item
from sennit.data.fields.chat import chat_template, omissions
from sennit.data.fields.chat.chat_images import Processor
from sennit.data.fields.chat.chat_template import Rendered
from sennit.data.fields.chat.conversations import IMAGE, Conversation, Unused
from sennit.data.fields.chat.serving import ChatTemplate
from sennit.data.fields.chat.splitting import Group, Splitter, shows_all
from sennit.data.fields.image.decode import decode
from sennit.errors import BadSample

_MOST_SPLITS_REMEMBERED = 100_000
_OPENING_ANSWER = Unused("the answer that opens the conversation has no prompt, so it is not trained.", "", "info")
_UNANSWERED = Unused("the turns after the last trained answer are left out.", "", "info")


class Draft(NamedTuple):
    """The text of one sample."""

    rendered: Rendered
    shown: Conversation
    """The turns that the text holds."""
    unused: list[Unused]


class Encoded(NamedTuple):
    """A sample before it is cut to `max_length`."""

    ids: np.ndarray
    trained: np.ndarray
    image_arrays: Item
    unread: str
    """The end of a long text, which lies past `max_length` and was not tokenised."""
    has_unread_image: bool = False


class ChatEncoder:
    def __init__(
        self, template: ChatTemplate, backend: tokenizers.Tokenizer, max_length: int, processor: Processor | None
    ) -> None:
        self.template, self._backend, self._max_length, self._processor = template, backend, max_length, processor
        self.splitter = Splitter(template, backend, max_length)
        self._keys = omissions.KeyCheck(template)
        self._splits: dict[int, list[list[int]]] = {}
        """The answers of each sample, for conversations that give several. Each sample would work it out again."""

    def count(self, conversation: Conversation, renders: bool) -> int:
        """Returns how many samples `part` gives. Unless it `renders`, a plain chat is judged by the examples alone."""
        _require_answers(conversation)
        if len(conversation.answers) == 1:
            return 1
        is_one = self.splitter.plain(conversation) if renders else self.splitter.is_one_sample(conversation)
        return 1 if is_one else len(self.splitter.groups(conversation))

    def part(self, conversation: Conversation, number: int, renders: bool) -> Draft:
        """Returns one of the samples that together train each answer once."""
        if self.splitter.is_one_sample(conversation) and (not renders or self.splitter.plain(conversation)):
            return self.single(conversation)
        _require_answers(conversation)
        key = xxhash.xxh3_128_intdigest(ascii(conversation).encode())
        if split := self._splits.get(key):
            return self._draft(conversation, {at: self.template.served(conversation, at) for at in split[number]})
        groups = self.splitter.groups(conversation)
        if len(groups) > 1:
            if len(self._splits) >= _MOST_SPLITS_REMEMBERED:
                self._splits.clear()
            self._splits[key] = list(map(list, groups))
        return self._draft(conversation, groups[number])

    def single(self, conversation: Conversation) -> Draft:
        """Returns the one sample that trains every answer, or raises if there is none."""
        _require_answers(conversation)
        if rendered := self.splitter.plain(conversation):
            return Draft(rendered, conversation, list(self._keys.idle(conversation)))
        group, *others = self.splitter.groups(conversation, exact_tokens=False)
        if others:
            message = "the chat template rewrites earlier turns here, so the answers cannot share a sample."
            raise BadSample("chat-template", message, "set the field's `split_answers: true`.")
        return self._draft(conversation, group)

    def answer(self, conversation: Conversation, index: int) -> Draft:
        """Returns the sample that trains the answer at one position alone."""
        turns = (*conversation.turns[:index], replace(conversation.turns[index], trained=True))
        _require_answers(replace(conversation, turns=turns[-1:]))
        conversation = replace(conversation, turns=turns)
        return self._draft(conversation, {index: self.template.served(conversation, index)})

    def _draft(self, conversation: Conversation, group: Group) -> Draft:
        last = max(group)
        shown = conversation.before(last + 1)
        unused = omissions.left_out(self.template, shown, group, partial(self._served_text, last))
        for index, served in group.items():
            unused += omissions.changed_words(shown.turns[index], served.answer)
        unused += self._keys.idle(shown)
        unused += [_OPENING_ANSWER] * (conversation.answers[0] == 0)
        unused += [_UNANSWERED] * (conversation.answers[-1] < len(conversation.turns) - 1)
        return Draft(self.splitter.rendered(list(group.values())), shown, unused)

    def _served_text(self, index: int, conversation: Conversation) -> str:
        return "".join(self.template.served(conversation, index))

    def literal(self, conversation: Conversation) -> Draft:
        """Returns the finished conversation as the template writes it, whatever it would be served as."""
        _require_answers(conversation)
        text, ranges, *_ = self.template.whole(conversation)
        answers = [turn for turn in conversation.turns if turn.role == "assistant"]
        trained = [span for span, turn in zip(ranges, answers, strict=True) if turn.trained]
        unused = list(self._keys.idle(conversation))
        if not (conversation.is_plain and shows_all(text, conversation.turns)):
            unused += omissions.left_out(self.template, conversation, conversation.answers, self.template.render)
        return Draft(Rendered(text, trained), conversation, unused)

    def prompt(self, conversation: Conversation) -> Draft:
        """Returns the text that asks for the next answer."""
        text, unused = self.template.prompt(conversation), list(self._keys.idle(conversation))
        if not (conversation.is_plain and shows_all(text, conversation.turns)):
            unused += omissions.left_out(self.template, conversation, (), self.template.prompt)
        return Draft(Rendered(text, []), conversation, unused)

    def encode(self, draft: Draft) -> Encoded:
        """Tokenises as much of a sample as `max_length` keeps, and all of a prompt."""
        rendered, processor = draft.rendered, self._processor
        if processor:
            processor.refuse_placeholders([_all_text(draft.shown)])
        if rendered.answers:
            rendered = chat_template.beginning(self._backend, rendered, self._max_length)
        ids, trained = chat_template.tokenise(self._backend, rendered)
        if not (processor and (images := draft.shown.images)):
            return Encoded(ids, trained, {}, rendered.unread)
        token = processor.image_token
        if rendered.unread and token in rendered.text[1 - len(token) :] + rendered.unread:
            return Encoded(ids, trained, {}, rendered.unread, has_unread_image=True)
        pictures = [decode(image, draft.shown.folder) for image in images]
        return Encoded(*processor.expand(rendered.text, pictures, ids, trained), rendered.unread)


def _require_answers(conversation: Conversation) -> None:
    answers = conversation.answers
    if not answers and any(turn.role == "assistant" for turn in conversation.turns):
        raise BadSample("chat-no-answer", "no answer is marked to be trained.", "mark one, or remove the row.")
    if not answers or any(conversation.turns[index].is_empty for index in answers):
        raise BadSample("chat-no-answer", "an answer is missing or empty.", "add it, or remove the row.")


def _all_text(conversation: Conversation) -> str:
    """Returns all that a conversation says, but for the marks of its images."""
    said = [
        (turn.content.replace(IMAGE, " "), turn.reasoning, turn.tool_calls, turn.keys) for turn in conversation.turns
    ]
    return str([said, conversation.tools])
