"""The first words of the texts that a model writes to calibrate itself. They only steer it to many kinds of text."""

from contextlib import suppress
from datetime import datetime
from itertools import zip_longest

from ...device import RingmillError
from ..chat.conversation import Chat, Conversation
from ..text.chat_text import encode_prompt
from ..text.tokenizer import Tokenizer

# A small model drifts back to English after a single foreign word.
_PLAIN = (
    *("The", "def ", "Nella città vecchia, ogni mattina", "She said", "#include", "Die Regierung hat am Montag"),
    *("We show that", "<div", "今天我们来讨论", "In 19", "function", "Il était une fois, dans un", "If you", "Let $"),
    *("Вчера вечером мы", "Section 2.", '{"', "Los científicos han descubierto que", "Dear", "import"),
    *("Het is belangrijk om te", "Chapter", "SELECT", "これは日本の"),
)
_QUESTIONS = (
    *("Why is the sea salty?", "Write a Python function.", "What is 17 * 23?", "Tell me a story."),
    *("Plan my weekend.", "Explica la inflación.", "Summarise a contract.", "Give me JSON for a book."),
)
_SYSTEM = {"role": "system", "content": "Help."}  # without one, many templates write a long one of their own
_SAME_DAY = {"strftime_now": datetime(2025, 1, 1).strftime}  # or a template with the date would give new weights daily


def openings(tokenizer: Tokenizer, chat: Chat) -> list[list[int]]:
    """One in four is a chat, if the model has a template."""
    chats = [_asked(question, tokenizer, chat) for question in _QUESTIONS]
    plain = [tokenizer.encode(text) or [0] for text in _PLAIN]
    return [each for four in zip_longest(plain[::3], chats, plain[1::3], plain[2::3]) for each in four if each]


def _asked(question: str, tokenizer: Tokenizer, chat: Chat) -> list[int]:
    user = {"role": "user", "content": question}
    for messages in ([_SYSTEM, user], [user]):  # some templates refuse a system message
        with suppress(RingmillError):
            text = chat.render(Conversation(messages, chat_template_kwargs=_SAME_DAY))
            return [token for part in encode_prompt(tokenizer, text, False) for token in part]
    return []
