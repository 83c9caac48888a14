"""Chats with pictures, and a view of the vision tower's work."""

from ringmill.serve.pictures.pictures import Pictures

SAMPLING = {"temperature": 0.9, "seed": 7, "max_tokens": 12, "ignore_eos": True, "logprobs": 5}


def asking(*parts):
    """One user's message, of texts and pictures' files."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def bits(reply):
    return reply.token_ids, reply.logprobs


def count_tiles(monkeypatch):
    """A list that gets each tile that a tower finishes."""
    tiles, finish = [], Pictures._finish

    def counted(pictures, job, rows):
        tiles.extend([job.span] * bool(job.lane))
        finish(pictures, job, rows)

    monkeypatch.setattr(Pictures, "_finish", counted)
    return tiles
