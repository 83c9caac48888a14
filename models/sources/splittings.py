"""The ways in which byte-level tokenizers cut a text into words. Their vocabularies do not say."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into the words that it merges within."""

    patterns: tuple[str, ...]  # applied one after another
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes one space or sign before it
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _pattern(words: str, digits: int, after_signs: str = "", letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|{_SPACES}",)


def _cased_words(ending: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_MARKED = r"\p{L}\p{M}"  # accents and vowel signs stay in their words
_QWEN_3_5 = _pattern(rf"(?i:{_ENDINGS})|{_LEAD}[{_MARKED}]+", 1, letters=_MARKED)
_GPT_4O = _pattern(_cased_words(f"(?i:{_ENDINGS})?"), 3, "/")
_LLAMA_3 = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2"
_TEKKEN = "tekken pixtral nemotron-3.5-embed"
# Chinese characters make words of their own.
_NO_HAN = _cased_words(f"(?i:{_ENDINGS})?", *(rf"[{case}&&[^\p{{Han}}]]" for case in (_UPPER, _LOWER)))
KIMI = Splitting(_pattern(rf"\p{{Han}}+|{_NO_HAN}", 3), whole_words=True)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese and Japanese
    r"[!-/:-@\[-`{-~][A-Za-z]+|"  # an ASCII sign joins the English word after it
    rf"[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[{_MARKED}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
)
SPLITTINGS = {  # by the names that GGUF files give them
    name: splitting
    for names, splitting in {
        """gpt-2 phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe gigachat
        a.x-4.0 mellum exaone4 jais trillion granite-docling""": Splitting((_GPT2,)),
        "olmo mpt modern-bert": Splitting((_GPT2,), nfc=True),
        "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": Splitting((r"\p{N}", _GPT2)),
        f"{_LLAMA_3} smaug-bpe glm4 glm5": Splitting(_pattern(_WORDS, 3), whole_words=True),
        "dbrx chatglm-bpe": Splitting(_pattern(_WORDS, 3)),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez": Splitting(_pattern(_WORDS, 1), nfc=True),
        "qwen35": Splitting(_QWEN_3_5, nfc=True),
        "stablelm2 hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe": Splitting(_pattern(_WORDS, 1)),
        _TEKKEN: Splitting(_pattern(_cased_words(), 1, "/"), whole_words=True),
        "gpt-4o llama4 inkling2 granite-embed-multi-97m": Splitting(_GPT_4O, whole_words=True),
        "kanana2 talkie minimax-m2": Splitting(_GPT_4O),
        "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting(_DEEPSEEK_V3),
        "kimi-k2": KIMI,
    }.items()
    for name in names.split()
}
STARTS_WITH_BOS = f"{_LLAMA_3} {_TEKKEN}".split()  # unless the file says otherwise
