"""Fetches the models that CI tests, so that `make test-full` can do that while it compiles."""

from ringmill.models.sources.hub import resolve

from .models import GRANITE, SMOL_135M, SMOL_360M

if __name__ == "__main__":
    for model in (SMOL_135M, SMOL_360M, GRANITE):
        resolve(model)
