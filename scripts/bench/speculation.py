"""What prompt lookup gains where an answer repeats its prompt, and what it costs where it does not."""

from typing import Annotated, Any

import typer

from ...serve import Result
from ...serve.engine.settings import Settings
from ..command import loads_model, open_engine, run
from ..flags import Rounds, option
from .figures import spread

_CODE = '''def moving_average(readings, window):
    """The mean of each run of `window` readings."""
    if window < 1 or window > len(readings):
        raise ValueError("the window must fit inside the readings")
    total = sum(readings[:window])
    averages = [total / window]
    for leaving, entering in zip(readings, readings[window:]):
        total += entering - leaving
        averages.append(total / window)
    return averages
'''
_NOTICE = """The library will close early on Friday so that the heating system can be replaced.
Books that fall due on that day may be returned on Monday without a fine.
The reading group will meet in the town hall instead of in the upstairs room.
Members who have reserved a computer will be offered another time by telephone.
"""
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "edit": (f"Rename `total` to `running` in this code. Reply with the whole code.\n```python\n{_CODE}```", {}),
    "extract": (f"{_NOTICE}\nCopy the sentences above word for word, as a numbered list.", {}),
    "explain": ("Explain why the sea is salty.", {}),
    "story": ("Write a short story about a lighthouse.", {"temperature": 0.8, "seed": 1}),
}

app = typer.Typer(add_completion=False)


@app.command()
@loads_model
def speculation(
    settings: Settings, rounds: Rounds = 5, max_tokens: Annotated[int, option("TOKENS", "The longest answer.")] = 128
) -> None:
    """Print t/s/u with speculation over t/s/u without, for one user."""
    with open_engine(settings) as on, open_engine(settings, speculate=0) as off:
        for name, (text, sampling) in CASES.items():
            prompt = on.chat_prompt([{"role": "user", "content": text}])
            keywords = {"temperature": 0, "max_tokens": max_tokens} | sampling
            pairs = [[engine.generate(prompt, **keywords)[0] for engine in (on, off)] for _ in range(rounds)]
            drafted, plain = pairs[0]
            assert drafted.token_ids == plain.token_ids and drafted.timings
            print(
                f"{name:8} {spread([_rate(a) / _rate(b) for a, b in pairs])}; {len(plain.token_ids)} tokens, "
                f"{drafted.timings.draft_acceptance or 0:.0%} of {drafted.timings.draft_tokens} drafted ones accepted"
            )


def _rate(result: Result) -> float:
    assert result.timings and result.timings.e2e_tsu
    return result.timings.e2e_tsu


if __name__ == "__main__":
    run(app, "speculation")
