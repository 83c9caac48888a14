"""The request fields of OpenAI, llama-server, vLLM, SGLang, Ollama, TGI and transformers that this server lacks.

A route that declares one of these names reads it itself, and the tables do not apply to that name there.
"""

from collections.abc import Collection
from typing import Any

# Each field that would change the result, with its values that ask for nothing. So do null, "" and [], always.
Neutral = dict[str, tuple[Any, ...]]


def _fields(names: str, *neutral: Any) -> Neutral:
    return dict.fromkeys(names.split(), neutral)


def asks_for_nothing(value: Any, neutral: tuple[Any, ...]) -> bool:
    return value in (None, "", []) or any(value == each and (value is True) == (each is True) for each in neutral)


_LLAMA_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

_SAMPLERS = (
    _fields("mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a epsilon_cutoff eta_cutoff", 0)
    | _fields("no_repeat_ngram_size encoder_no_repeat_ngram_size penalty_alpha diversity_penalty n_indent", 0)
    | _fields("typical_p typ_p tfs_z tfs top_h guidance_scale encoder_repetition_penalty length_penalty", 1)
    | _fields("top_n_sigma", 0, -1)
    | _fields("adaptive_target", -1)
    | _fields("min_keep", 0, 1)
    | _fields("samplers", _LLAMA_SAMPLERS, "edskypmxt")  # llama-server's own order, in both spellings
    | _fields("num_beams num_beam_groups num_return_sequences n_cmpl", 1)
    | _fields("use_beam_search token_healing watermark watermarking", False)
    | _fields("temp random_seed dola_layers logits_processors watermarking_config assistant_ensemble_weight")
    | _fields("exponential_decay_length_penalty trace_decode_token_ids")
    | _fields("vllm_xargs extra_args", {})
)
_CONSTRAINTS = (
    _fields("allowed_token_ids bad_words bad_words_ids suppress_tokens begin_suppress_tokens force_words_ids")
    | _fields("forced_bos_token_id forced_eos_token_id constraints format")
    | _fields("guided_grammar regex ebnf guided_whitespace_pattern structural_tag")
    | _fields("grammar_lazy guided_json_object", False)
    | _fields("sequence_bias", {})
)
_STOPS = (
    _fields("max_length max_time eos_token_id stop_regex")
    | _fields("min_length", 0)
    | _fields("t_max_predict_ms", 0, -1)
    | _fields("repetition_detection", {})
    | _fields("thinking_token_budget reasoning_budget_tokens thinking_budget_tokens reasoning_budget", -1)
)
_OUTPUTS = (
    _fields("echo return_full_text include_stop_str_in_output decoder_input_details streaming", False)
    | _fields("return_tokens return_token_ids return_tokens_as_token_ids return_token_offsets", False)
    | _fields("return_prompt_text output_scores output_logits output_attentions output_hidden_states", False)
    | _fields("no_stop_trim return_hidden_states", False)
    | _fields("logprobs top_logprobs n_probs top_n_tokens post_sampling_probs", 0)
    | _fields("spaces_between_special_tokens detokenize", True)
    | _fields("prompt_logprobs logprob_token_ids prompt_logprob_token_ids response_fields preserved_tokens audio")
    | _fields("modalities", ["text"])
)
_PROMPTS = (
    _fields("prompt_embeds images image_data suffix input_prefix input_suffix input_extra")
    | _fields("template context system system_prompt instructions tool_prompt guideline previous_input_messages")
    | _fields("tools functions web_search_options moderation")
    | _fields("tool_choice", "none", "auto")
    | _fields("function_call", "none")
    | _fields("continue_final_message", False)
)
_INPUTS = (
    _fields("truncate_prompt_tokens lora lora_request adapter_id")
    | _fields("truncate", True, False)  # Ollama's switch: a text that is too long is a 400 either way. TGI's is a count
)

TEMPLATING = _fields("chat_template documents")
GENERATING = _SAMPLERS | _CONSTRAINTS | _STOPS | _OUTPUTS | _PROMPTS | _INPUTS | TEMPLATING
CHATTING = (
    GENERATING
    | _fields("think enable_thinking reasoning_effort reasoning_budget_message previous_response_id")
    | _fields("reasoning thinking output_config output_format", {})
    | _fields("reasoning_format", "auto", "deepseek")
    | _fields("raw add_special_tokens", False)
    | _fields("include_reasoning add_generation_prompt parallel_tool_calls", True)
    | _fields("separate_reasoning stream_reasoning", True)
)
MESSAGING = CHATTING | _fields("compaction container mcp_servers")
RESPONDING = CHATTING | _fields("background", False) | _fields("context_management conversation prompt")
TOKENIZING = TEMPLATING | _fields("parse_special", True) | _fields("with_pieces", False) | _fields("add_special")
EMBEDDING = (
    _INPUTS
    | _fields("add_special_tokens normalize use_activation", True)
    | _fields("embd_normalize", 2)
    | _fields("embed_dtype", "float32")
    | _fields("endianness", "native", "little")
    | _fields("padding", "do_not_pad")
    | _fields("messages instruction prompt_name pooling pooling_type")
)

# Other names for this server's sampling parameters. They are obeyed. Beside the own name, a neutral value gives way.
SYNONYMS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "n_predict": ("max_tokens", (-1,)),
    "num_predict": ("max_tokens", (-1, -2)),
    "max_new_tokens": ("max_tokens", ()),
    "max_output_tokens": ("max_tokens", ()),
    "min_new_tokens": ("min_tokens", (0,)),
    "repeat_penalty": ("repetition_penalty", (1,)),
    "stop_sequences": ("stop", ()),
    "stop_strings": ("stop", ()),
}

# Objects in which other servers take the fields that this one takes at the top of the body.
WRAPPERS = ("options", "parameters", "generation_config", "sampling_params", "extra_body")

# Fields that real clients send, and that would be taken for slips, as speed would for seed.
LOOKALIKES = ("speed", "type", "image", "outputs", "context", "bos_token_id")

# Names for one wish. A refusal points to the first of them that the route has.
_KIN = [
    "reasoning_effort reasoning thinking think enable_thinking",
    "thinking_token_budget reasoning_budget_tokens thinking_budget_tokens reasoning_budget",
    "response_format format output_config output_format guided_json_object",
    "structured_outputs grammar guided_grammar regex ebnf",
    "logit_bias bad_words bad_words_ids suppress_tokens sequence_bias",
    "logprobs top_logprobs n_probs top_n_tokens output_scores",
    "echo return_full_text prompt_logprobs decoder_input_details",
    "system instructions messages system_prompt",
    "tools functions",
    "tool_choice function_call",
    "model lora lora_request adapter_id",
    "n n_cmpl num_return_sequences",
    "max_tokens max_length",
    "min_tokens min_length",
    "stop_token_ids eos_token_id",
    "temperature temp",
    "seed random_seed",
    "stream streaming",
    "add_special_tokens add_special",
    "return_token_strs with_pieces",
]


def counterpart(name: str, declared: Collection[str]) -> str | None:
    kin = next((names for names in map(str.split, _KIN) if name in names), ())
    return next((each for each in kin if each in declared), None)
