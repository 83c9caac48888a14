"""Each family's prompt, against the layout that its makers publish."""

import gc
import weakref

import pytest

from ringmill.serve.errors import ContextExceeded, RequestError
from ringmill.serve.text.infill import File, can_infill, infill_of
from ringmill.serve.text.tokenizer import Tokenizer

QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>"
LAYOUTS = {
    QWEN: "<s><|fim_prefix|> a<|fim_suffix|>b<|fim_middle|>",
    f"{QWEN} <|start_of_role|>": "<s><|fim_prefix|><|fim_suffix|>b<|fim_middle|> a",
    "<fim_prefix> <fim_suffix> <fim_middle>": "<s><fim_prefix> a<fim_suffix>b<fim_middle>",
    "▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>": "<s> <PRE> a <SUF>b <MID>",
    "[PREFIX] [SUFFIX] [MIDDLE]": "<s>[SUFFIX]b[PREFIX] a",
    "<|code_prefix|> <|code_suffix|> <|code_middle|> [gMASK] <sop>": (
        "[gMASK]<sop><|code_prefix|> a<|code_suffix|>b<|code_middle|>"
    ),
}


@pytest.fixture
def with_marks(make_folder):
    """A SentencePiece tokenizer. Its marks are not special, as Qwen's are not."""

    def make(marks):
        added = {1000 + at: {"content": mark, "normalized": False} for at, mark in enumerate(marks.split())}
        return Tokenizer(make_folder(added_tokens_decoder=added))

    return make


@pytest.mark.parametrize("marks", LAYOUTS)
def test_the_layout_is_the_familys_and_code_stays_text(with_marks, marks):
    tokenizer = with_marks(marks)
    infill = infill_of(tokenizer, "suffix")
    plain = infill.prompt("a", "b", 100)
    assert tokenizer.decode(plain, skip_special=False) == LAYOUTS[marks]
    code = " ".join(marks.split()[:3]) + "</s>"
    spelled = infill.prompt(code, code, 1000)
    assert [id for id in spelled if id in tokenizer.added] == [id for id in plain if id in tokenizer.added]
    assert tokenizer.decode(spelled).count("</s>") == 2


def test_the_oldest_files_go_first_and_then_the_furthest_code(with_marks):
    tokenizer = with_marks(QWEN)

    def fitted(room, prefix="a", suffix="b"):
        ids, cut = infill_of(tokenizer, "").fitted(prefix, suffix, [File("x", "old\n"), File("y", "new\n")], room)
        assert len(ids) <= room
        return tokenizer.decode(ids), cut

    whole = "<|repo_name|>project\n<|file_sep|>x\nold\n<|file_sep|>y\nnew\n<|file_sep|>current\n"
    gap = LAYOUTS[QWEN].removeprefix("<s>")
    assert fitted(39) == (whole + gap, False)
    assert fitted(38) == (whole.replace("<|file_sep|>x\nold\n", "") + gap, True)
    assert fitted(20) == (gap, True)
    text, cut = fitted(60, "x" * 5000 + "near", "next" + "y" * 5000)
    assert cut and "xnear<|fim_suffix|>nexty" in text
    with pytest.raises(ContextExceeded):
        infill_of(tokenizer, "").prompt("x" * 40, "y" * 40, 60)


def test_a_model_without_all_three_marks_is_refused(with_marks):
    tokenizer = with_marks("<|fim_prefix|> <|fim_suffix|>")
    assert not can_infill(tokenizer)
    with pytest.raises(RequestError, match="cannot fill in the middle"):
        infill_of(tokenizer, "suffix")


def test_it_does_not_keep_an_unloaded_models_tokenizer(with_marks):
    tokenizer = with_marks(QWEN)
    infill_of(tokenizer, "").prompt("a", "b", 100)
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None
