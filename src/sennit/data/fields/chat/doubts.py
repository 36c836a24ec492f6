"""Names conversations that are written as they stand, but probably do not say what their author meant."""

from collections.abc import Iterator

from sennit.data.fields.chat.conversations import Conversation, Unused
from sennit.data.fields.chat.serving import ChatTemplate
from sennit.errors import quote

_CODE = "chat-doubtful"
CONTINUED_TEXT = Unused(
    "a row of plain text is continued as it stands, without the chat template.",
    "to ask it as a question, set the field's `prompt` to its column, as in data.fields.chat.prompt=text.",
    "info",
    _CODE,
)


def doubts(template: ChatTemplate, conversation: Conversation) -> Iterator[Unused]:
    for token in template.stop_tokens:
        if any(token in turn.content for turn in conversation.turns):
            message = f"a message holds the token {quote(token)}, which ends a turn. The template adds its own."
            fix = "take the template's marks out of the rows, or give each finished text in a column `text`."
            yield Unused(message, fix, code=_CODE)
    if "tool_call_id" not in template.words and _has_results_out_of_order(conversation):
        message = "tool results stand in another order than their calls, and the chat template writes no ids."
        yield Unused(message, "put the results in the order of the calls.", code=_CODE)


def _has_results_out_of_order(conversation: Conversation) -> bool:
    waiting: list[str | None] = []
    for turn in conversation.turns:
        if turn.role != "tool":
            waiting = [call.id for call in turn.tool_calls]
        elif waiting:
            expected, answered = waiting.pop(0), str(turn.keys.get("tool_call_id"))
            if answered != expected and answered in waiting:
                return True
    return False
