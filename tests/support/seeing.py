"""Asks about pictures on every protocol, through its own client."""

import base64

import anthropic

from ringmill.models.sources.hub import resolve

from .ollama import client_of
from .pictures import data_url


def image_block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def chat_message(files, question):
    parts = [{"type": "image_url", "image_url": {"url": data_url(file), "detail": "low"}} for file in files]
    return {"role": "user", "content": [*parts, {"type": "text", "text": question}]}


def answers(server, files, question, length):
    """Each protocol's greedy answer, and its count of the prompt's tokens."""
    model, found = server.model, {}
    chat = server.chat([chat_message(files, question)], temperature=0, max_tokens=length)
    found["chat"] = chat.choices[0].message.content, chat.usage.prompt_tokens

    parts = [{"type": "input_image", "image_url": data_url(file), "detail": "auto"} for file in files]
    asked = [{"role": "user", "content": [*parts, {"type": "input_text", "text": question}]}]
    response = server.sdk.responses.create(model=model, input=asked, temperature=0, max_output_tokens=length)
    found["responses"] = response.output_text, response.usage.input_tokens

    asked = [{"role": "user", "content": [*map(image_block, files), {"type": "text", "text": question}]}]
    transport = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=transport) as sdk:
        message = sdk.messages.create(model=model, messages=asked, max_tokens=length, extra_body={"temperature": 0})
        found["messages"] = message.content[0].text, sdk.messages.count_tokens(model=model, messages=asked).input_tokens

    ollama, options = client_of(server), {"temperature": 0, "num_predict": length}
    reply = ollama.chat(model, [{"role": "user", "content": question, "images": files}], options=options)
    found["ollama chat"] = reply.message.content, reply.prompt_eval_count
    reply = ollama.generate(model, question, images=files, options=options)
    found["ollama generate"] = reply.response, reply.prompt_eval_count
    return found


def unsplit(model, folder):
    """A trained model that makes one tile of a picture, where it would make 13 or more."""
    for file in resolve(model).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(file.read_text().replace('splitting": true', 'splitting": false'))
        else:
            (folder / file.name).symlink_to(file)
    return folder
