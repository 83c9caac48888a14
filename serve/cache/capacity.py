"""The size of a KV pool, and of the steps that use it. It is fixed when the model is loaded."""

from dataclasses import dataclass

from ...device.formats import KV_F16, KvFormat
from ...models.kv_layout import pages_for


@dataclass(frozen=True)
class Capacity:
    pages: int
    context: int  # never more than the pool holds, so a request that is accepted can always run
    users: int
    step_tokens: int
    outputs: int  # rows of logits in one step
    windows: tuple[int | None, ...] = (None,)  # of each group of layers that has its own pages
    kv_format: KvFormat = KV_F16
    short_context: int | None = None  # a longer sequence has other keys and values for all its tokens (longrope)
    state_pages: int = 0  # that one sequence's state takes, if the model has recurrent layers
    span_tokens: int = 0  # the most in a picture's span, if those see each other both ways and so must run together

    @property
    def most_rows(self) -> int:
        """A step may go beyond `step_tokens` to reach the end of such a span."""
        return self.step_tokens + self.span_tokens

    def is_long(self, tokens: int) -> bool:
        return self.short_context is not None and tokens > self.short_context

    def pages_for(self, tokens: int) -> int:
        return pages_for(self.windows, tokens, self.most_rows) + self.state_pages
