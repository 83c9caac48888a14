"""One short record for each family of encoders."""

from .bert import BERT, ROBERTA, XLM_ROBERTA
from .embedding_gemma import EMBEDDING_GEMMA
from .family import EncoderFamily
from .modernbert import MODERNBERT
from .nomic_bert import NOMIC_BERT

ENCODERS = {each.model_type: each for each in (BERT, ROBERTA, XLM_ROBERTA, MODERNBERT, NOMIC_BERT, EMBEDDING_GEMMA)}

__all__ = ["ENCODERS", "EncoderFamily"]
