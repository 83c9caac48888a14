"""Runs an encoder op by op, with no engine."""

import numpy as np

from ringmill.device import open_device
from ringmill.models.encoder import Encoder, Rows
from ringmill.models.loader import Loader
from ringmill.models.precision import Precision
from ringmill.models.sources.source import open_source


def hidden_states(model, texts, types=None, device="numpy", weights="exact"):
    """[tokens, hidden] for each list of ids. All of them share one pack."""
    source, lengths = open_source(model), [len(text) for text in texts]
    config, ends = source.config(), np.cumsum(lengths)
    starts = np.repeat(ends - lengths, lengths)
    types = np.concatenate(types) if types else np.zeros(ends[-1])
    columns = np.concatenate(texts), np.arange(ends[-1]) - starts, types, starts, np.repeat(ends, lengths)
    with open_device(device) as opened, source.checkpoint(config) as checkpoint:
        encoder = Encoder(config, Loader(opened, checkpoint, Precision(weights, config)))
        hidden = encoder(Rows(*(opened.tensor(each.astype(np.int32)) for each in columns)))
        return np.split(np.array(hidden.numpy()), ends[:-1])


def cosine(a, b):
    return float(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
