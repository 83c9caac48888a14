"""Small chat templates, each with traits of real ones."""

from support.tiny import CHAT_TEMPLATE

# Qwen3's traits: hermes calls, and reasoning that is kept, switched off or opened by the prompt.
THINKER = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n
{%- if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content + '' }}
{%- for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if reasoning_effort is defined and reasoning_effort != 'none' %}({{ reasoning_effort }}){% endif %}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% elif opened %}{{ '<think>\\n' }}{% endif %}
{%- endif %}"""
THINKER_MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# Granite 3.3's trait: with thinking on, it asks for tags around the answer too.
WRAPPER = "{{ 'Think in <think></think>. Answer in <response></response>.' if thinking }}" + CHAT_TEMPLATE

# gpt-oss's traits: channels, one call in a turn, and a description for every tool.
CHANNELS = """<|start|>system<|message|>Reasoning: {{ reasoning_effort }}
{%- for t in tools or [] %}{{ ' // ' + t.function.description + t.function.name }}{% endfor %}<|end|>
{%- for m in messages %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
CHANNEL_MARKS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]

# The three below drop all thinking from before the user's last message.
_ASKED = """{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}"""
_LISTED = "{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' if tools }}"
_XML_CALL = r"""{{ '<tool_call>\n<function=' + c.function.name + '>\n' }}
{%- for key, value in c.function.arguments.items() %}{{ '<parameter=' + key + '>\n' }}
{{- value | tojson if value is iterable and value is not string else value }}{{ '\n</parameter>\n' }}
{%- endfor %}{{ '</function>\n</tool_call>' }}"""

# Qwen3.5's traits: XML calls, a thought that the prompt opens, and only one system message.
OPEN_THINKER = (
    _ASKED
    + _LISTED
    + r"""{% for m in messages %}
{{- raise_exception('a late system message') if m.role == 'system' and not loop.first }}
{{- '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' and loop.index > ns.asked %}
{{- '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ '\n\n' if loop.first else '\n' }}CALL{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
""".replace("CALL", _XML_CALL)
)

# Nemotron 3's: the same calls, but with a line break after each, and empty tags where there is no thought.
EMPTY_TAGS = (
    _ASKED
    + _LISTED
    + r"""{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}{% set kept = m.reasoning_content and loop.index > ns.asked %}
{{- '<think>\n' + m.reasoning_content + '\n</think>\n' if kept else '<think></think>' }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ '\n' if loop.first }}CALL{{ '\n' }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n<think>' + ('</think>' if enable_thinking is false else '\n') }}
""".replace("CALL", _XML_CALL)
)

# LFM2.5's: Python-style calls, a thought that no switch turns off, and a token that is cut off a text by its length.
PYTHONIC = (
    _ASKED
    + _LISTED
    + r"""{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- set text = ('<think>' + m.thinking + '</think>' if m.thinking and loop.index > ns.asked else '') + m.content %}
{{- '<think>' + text[7:] if text.startswith('<think>') else text }}
{%- for c in m.tool_calls %}{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ c.function.name }}(
{%- for key, value in c.function.arguments.items() %}{{ ', ' if not loop.first }}{{ key }}=
{{- "'" + value + "'" if value is string else value | tojson if value is iterable else value }}{% endfor %})
{{- ']<|tool_call_end|>' if loop.last }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' }}"""
)
PYTHONIC_MARKS = ["<|tool_call_start|>", "<|tool_call_end|>"]

# GLM-4.7's: arguments in pairs of tags, no token that closes a turn, and only a closer where there is no thought.
_PAIRS = (
    _ASKED
    + r"""{{ '<|system|>' + tools | tojson if tools }}{% for m in messages %}
{{- '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}
{%- if m.role == 'assistant' %}{% set kept = m.reasoning_content and loop.index > ns.asked %}
{{- gap + ('<think>' + m.reasoning_content + '</think>' if kept else empty) }}{% endif %}
{{- gap + m.content if m.content }}{% for c in m.tool_calls %}{{ gap + '<tool_call>' + c.function.name + gap }}
{%- for key, value in c.function.arguments.items() %}<arg_key>{{ key }}</arg_key>{{ gap }}<arg_value>
{{- value if value is string else value | tojson }}</arg_value>{{ gap }}{% endfor %}</tool_call>{% endfor %}
{%- endfor %}<|assistant|>{{ gap + empty if enable_thinking is false else opened }}"""
)
PAIRS = "{% set gap, empty, opened = '', '</think>', '<think>' %}" + _PAIRS
# GLM-4.5's and 4.6's: a line break before each part, which the model writes, as it does the thought's opener.
SPACED_PAIRS = r"{% set gap, empty, opened = '\n', '<think></think>', '' %}" + _PAIRS
PAIR_MARKS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
PAIR_TURNS = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "[gMASK]"]

# Kimi K2 Thinking's: a section of calls, in which an id stands for the name, and a result that repeats the id.
NUMBERED = (
    _LISTED
    + r"""{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{{- '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}{{ m.tool_call_id }}{{ m.content }}
{%- for c in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id -}}
<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>
{{- '<|tool_calls_section_end|>' if loop.last }}{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' }}"""
)
NUMBERED_MARKS = ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"]
NUMBERED_MARKS += ["<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"]

# As in llama.cpp's copies of Kimi's: it makes the ids itself, and queues them in a list for the results.
QUEUED = "{% set own = namespace(ids=[], count=0) %}" + NUMBERED.replace(
    "{{ c.id -}}",
    "{% set id = 'functions.' ~ c.function.name ~ ':' ~ own.count %}{% set own.count = own.count + 1 %}"
    "{% set _ = own.ids.append(id) %}{{ id -}}",
).replace("m.tool_call_id", "own.ids.pop(0) if m.role == 'tool'")
# Kimi K2's first: it numbers each message's calls from 0, but prints the ids that the results come with.
RESTARTING = NUMBERED.replace("c.id", "'functions.' ~ c.function.name ~ ':' ~ loop.index0")

# Gemma 4's: its own syntax for values, results inside the model's turn, and any text only after them, which ends it.
# It leaves out a parameter that is called description.
GEMMA = (
    _ASKED
    + r"""{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, each in v | dictsort if k != 'description' or each is string %}
{{- ',' if not loop.first }}{{ k }}:{{ value(each) }}
{%- endfor %}}{% elif v is sequence %}[{% for each in v %}{{ ',' if not loop.first }}{{ value(each) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}
{{- '<|turn>system\n' ~ ('<|think|>' if enable_thinking) ~ (value(tools) if tools) ~ '<turn|>\n' }}
{%- set turn = namespace(open=false) %}{% for m in messages if m.role != 'tool' %}
{{- '<|turn>' + m.role.replace('assistant', 'model') + '\n' if not (turn.open and m.role == 'assistant') }}
{%- if m.reasoning and m.tool_calls and messages.index(m) >= ns.asked %}
{{- '<|channel>thought\n' + m.reasoning + '\n<channel|>' }}{% endif %}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name + value(c.function.arguments) }}<tool_call|>{% endfor %}
{%- RESULTS %}<|tool_response>response:{{ name + value({'value': text}) }}<tool_response|>{% endfor %}{% endfor %}
{%- set turn.open = m.tool_calls and not m.content %}{{ m.content + '<turn|>\n' if not turn.open }}{% endfor %}
{%- if messages[-1].role != 'tool' and not turn.open %}
{{- '<|turn>model\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- elif reopened %}{{ '<|channel>thought\n' }}{% endif %}"""
)
# Its first ones take results only in a field of the assistant's message.
FIRST_GEMMA = GEMMA.replace("RESULTS", "for r in m.tool_responses %}{% for name, text in [(r.name, r.response)]")
GEMMA = GEMMA.replace(
    "RESULTS",
    "for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "{% set name, text = c.function.name, r.content",
)
GEMMA_MARKS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|think|>"]
GEMMA_MARKS += ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"]

# Qwen3-VL Thinking's: hermes calls after a thought that the prompt always opens.
ALWAYS_THINKS = OPEN_THINKER.replace(_XML_CALL, r"{{ '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}")
ALWAYS_THINKS = ALWAYS_THINKS.replace("enable_thinking is false", "false").replace(r"'\n\n' if loop.first else ", "")

# LFM2's: it lists the tools, and never writes a call or the tokens around one.
LISTS_TOOLS = "{{ 'List of tools: ' + tools | tojson if tools }}" + CHAT_TEMPLATE


def chatml(turn, tools="{{ tools | tojson if tools }}", sign="<tool_call>"):
    return f"{{# {sign} #}}{tools}{{% for m in messages %}}[{{{{ m.role }}}}]{turn}{{% endfor %}}[assistant]"


def fail_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not like that') }}}}{{% endif %}}"


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TURN = "{{ m.content }}" + CALLS
_COUNTED = "{% set n = namespace(turns=0) %}{{ tools | tojson if tools }}"
TRAITS = {
    "knows no tools": CHAT_TEMPLATE,
    "skips unknown roles": chatml("{% if m.role != 'tool' %}" + TURN + "{% endif %}"),
    "rejects the tool role": chatml(fail_if("m.role == 'tool'") + TURN),
    "needs content": chatml("{{ m.content + '' }}" + CALLS),
    "needs parts": chatml("{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "prints None": chatml("{{ m.get('content') }}" + CALLS),
    "needs null content": chatml(fail_if("m.tool_calls and m.content is not none") + "{{ m.content or '' }}" + CALLS),
    "drops content beside calls": chatml("{{ m.content if not m.tool_calls }}" + CALLS),
    "rejects parallel calls": chatml(fail_if("m.tool_calls | length > 1") + TURN),
    "prints only the first call": chatml(TURN.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "needs short ids": chatml(
        "{% for c in m.tool_calls %}"
        + fail_if("c.id | length != 9")
        + "{% endfor %}"
        + fail_if("m.role == 'tool' and m.tool_call_id | length != 9")
        + TURN
    ),
    "needs a result's name": chatml("{{ m.name + '' if m.role == 'tool' }}" + TURN),
    "needs arguments as text": chatml(TURN.replace("arguments | tojson", "arguments + ''")),
    "would print Python's dict": chatml(TURN.replace(" | tojson", "")),
    "needs descriptions": chatml(
        TURN,
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{{ t.function.parameters.properties.keys() | list }}{% endfor %}",
    ),
    "fails on some schemas": chatml(
        TURN,
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}{% endfor %}",
    ),
    "needs a list of tools": chatml(TURN, "{% for t in tools %}{{ t | tojson }}{% endfor %}"),
    "takes xml_tools": chatml(TURN, "{{ xml_tools | tojson if xml_tools }}"),
    "takes tools in the system message": chatml("{{ m.tools }}{{ m.content }}", "", "<|/tool|>"),
    "has no system role": chatml(fail_if("m.role == 'system'") + TURN),
    "drops later system messages": chatml("{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}"),
    "alternates strictly": chatml(fail_if("(m.role == 'user') != loop.index0 is even") + "{{ m.content }}", "", ""),
    "alternates outside calls": chatml(
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + fail_if("(m.role == 'user') != n.turns is even")
        + "{% set n.turns = n.turns + 1 %}{{ m.content }}{% else %}{{ m.content if not m.tool_calls }}"
        + CALLS
        + "{% endif %}",
        _COUNTED,
    ),
    "uses channels": CHANNELS,
    "thinks": THINKER,
}
