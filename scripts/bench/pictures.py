"""The time to the first token over HTTP, for a new picture and for the same one again, beside llama-server's.

All the servers load the same two files and get the very same requests. They stay up, and take turns in each round.
"""

import base64
import io
import shlex
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import typer
from PIL import Image, ImageDraw, ImageFont

from ...device import RingmillError
from ..command import run
from ..flags import Rounds, option
from ..tables import figures_table, plain_console
from .agent import served
from .figures import spread

WORDS = ("HELLO", "RIVER", "GARDEN", "WINDOW", "MARKET", "SILVER", "BRIDGE", "ORANGE")
QUESTION = "What word is written in the picture?"
MOST_TOKENS_APART = 0.02  # the servers may spell the line breaks between tiles differently


class Sight(NamedTuple):
    """What one server did with one picture."""

    new_seconds: float
    again_seconds: float
    prompt_tokens: int
    answer: str
    logprob: float  # of the answer's first token


def pictures(
    model: Annotated[Path, typer.Argument(metavar="FILE", help="A GGUF file.", exists=True, dir_okay=False)],
    mmproj: Annotated[Path, typer.Argument(metavar="MMPROJ", help="Its vision tower.", exists=True, dir_okay=False)],
    llama_server: Annotated[
        Path | None, option("PROGRAM", "llama.cpp's server.", "none", exists=True, dir_okay=False)
    ] = None,
    llama_flags: Annotated[
        list[str] | None,
        option("FLAGS", "Flags for llama-server, in one string. Repeat it to try several.", "-fa on, and -fa off"),
    ] = None,
    ringmill_flags: Annotated[str, option("FLAGS", "More flags for ringmill serve, in one string.", "none")] = "",
    width: Annotated[int, option("PIXELS", "The pictures' width.", min=16)] = 1024,
    height: Annotated[int, option("PIXELS", "The pictures' height.", min=16)] = 256,
    rounds: Rounds = 5,
) -> None:
    """Show each server a new picture of a word in each round. ringmill is compared with llama-server's best flags."""
    with ExitStack() as stack:
        # ringmill takes the mmproj file that lies beside the model, so the two get a folder of their own.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours, tower = folder / model.name, folder / mmproj.name
        ours.symlink_to(model.absolute())
        tower.symlink_to(mmproj.absolute())
        ringmill = [str(Path(sys.executable).with_name("ringmill")), "serve", str(ours), "--cache", "off"]
        commands = {"ringmill": [*ringmill, *shlex.split(ringmill_flags)]}
        if llama_server:
            llama = [str(llama_server.absolute()), "--model", str(model), "--mmproj", str(mmproj)]
            for flags in llama_flags or ["-fa on", "-fa off"]:
                commands[f"llama-server {flags}"] = [*llama, *shlex.split(flags)]
        clients = {name: stack.enter_context(served(name, command)) for name, command in commands.items()}
        results: dict[str, list[Sight]] = {name: [] for name in clients}
        for number in range(-1, rounds):  # the first one only loads the towers
            url = picture(number, width, height)
            for name, client in clients.items():
                results[name].append(look(name, client, url))
                print(f"{name} took {results[name][-1].new_seconds:.2f} s", file=sys.stderr)
    report({name: sights[1:] for name, sights in results.items()})


def word(number: int) -> str:
    return WORDS[number % len(WORDS)]


def picture(number: int, width: int, height: int) -> str:
    """A data URL. Each has its own shade of paper, so that not even a blank tile was seen before."""
    image, file = Image.new("RGB", (width, height), (254 - number % 64, 254 - number // 64 % 64, 255)), io.BytesIO()
    font = ImageFont.load_default(min(height / 2, width / 6))
    ImageDraw.Draw(image).text((width / 2, height / 2), word(number), "black", font, "mm")
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def look(name: str, client: httpx.Client, url: str) -> Sight:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]

    def ask(**more: object) -> tuple[float, Any]:
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **more}
        began = time.perf_counter()
        response = client.post("/v1/chat/completions", json=body)
        if not response.is_success:
            raise RingmillError(f"{name} answered {response.status_code}: {response.text[:300]}")
        return time.perf_counter() - began, response.json()

    time.sleep(0.2)  # lets the last server's workers stop spinning
    (new, _), (again, _) = ask(max_tokens=1), ask(max_tokens=1)
    _, whole = ask(max_tokens=16, logprobs=True, top_logprobs=1)
    [choice] = whole["choices"]
    answer, logprob = choice["message"]["content"].strip(), choice["logprobs"]["content"][0]["logprob"]
    return Sight(new, again, whole["usage"]["prompt_tokens"], answer, logprob)


def report(results: dict[str, list[Sight]]) -> None:
    rows, ours = [], results["ringmill"]
    for name, sights in results.items():
        new, again = [each.new_seconds for each in sights], [1e3 * each.again_seconds for each in sights]
        read = sum(word(number) in each.answer.upper() for number, each in enumerate(sights))
        rows.append([name, str(sights[0].prompt_tokens), spread(new), spread(again), f"{read} of {len(sights)}"])
        print(f"{name}: {', '.join(f'{each.answer!r} ({each.logprob:.3f})' for each in sights)}")
    print("Those are the answers, each with its first token's logprob.")
    headings = ["server", "prompt\ntokens", "new picture\nseconds", "again\nms", "words\nread"]
    plain_console().print(figures_table(headings, rows, names=1))
    print(f"ringmill, a new picture's time / again: {spread([s.new_seconds / s.again_seconds for s in ours])}")
    if peers := [name for name in results if name != "ringmill"]:
        best = min(peers, key=lambda name: statistics.median(each.new_seconds for each in results[name]))
        if abs(results[best][0].prompt_tokens / ours[0].prompt_tokens - 1) > MOST_TOKENS_APART:
            raise RingmillError("the servers cut the picture into different numbers of tokens; try another size")
        ratios = [theirs.new_seconds / own.new_seconds for theirs, own in zip(results[best], ours, strict=True)]
        print(f"A new picture's time, {best} / ringmill: {spread(ratios)}")


if __name__ == "__main__":
    run("pictures", pictures)
