"""A module for each protocol. Routes that tokenise are plain functions, which FastAPI runs off the event loop."""

from .openai_chat import OPENAI_CHAT
from .openai_completions import OPENAI_COMPLETIONS
from .openai_models import OPENAI_MODELS
from .tokenizer import TOKENIZER

PROTOCOLS = [OPENAI_COMPLETIONS, OPENAI_CHAT, TOKENIZER, OPENAI_MODELS]
