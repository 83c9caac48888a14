"""Fetches the models that CI tests, so that `make test-full` can do that while it compiles."""

from ringmill.models.sources.hub import resolve

from .encoders import GRANITE_30M, MINILM, MS_MARCO
from .models import GRANITE, SMOL_135M, SMOL_360M
from .vision import SMOLVLM

if __name__ == "__main__":
    for model in (SMOL_135M, SMOL_360M, GRANITE, MINILM, GRANITE_30M, MS_MARCO, SMOLVLM):
        resolve(model)
