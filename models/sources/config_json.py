"""Reads a folder's config.json, and hands it to the family that it names."""

from pathlib import Path

from ...device import RingmillError
from ..config import Config
from ..families import FAMILIES, Family
from ..families.encoders import ENCODERS, EncoderFamily
from ..fields import Fields
from .files import read_json, weights_entry
from .quantisation_config import read_quantisation

_MULTIMODAL = {  # and the type that their text_config has by default
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
# Keys that are read without having a default.
_COMMON = """model_type architectures auto_map *dtype quantization_config num_key_value_heads head_dim rope_scaling
    rope_parameters partial_rotary_factor original_max_position_embeddings sliding_window layer_types is_causal
    num_experts num_local_experts mlp_only_layers no_rope_layers clip_qkv final_logit_softcapping
    use_bidirectional_attention"""
_HARMLESS = """_* *_token_id *dropout* *_pdrop *version initializer_range use_cache cache_implementation pretraining_tp
    gradient_checkpointing *attn_implementation output_* return_dict router_aux_loss_coef router_jitter_noise unsloth_*
    transformers.js_config id2label label2id problem_type"""
_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model")
_PHI_3 = {"full_attn_mod": (1,), "interpolate_factor": (1,)}  # what Microsoft's checkpoints have beyond those


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        if names := [file.name for file in folder.glob("*")]:
            weights_entry(names, str(folder))  # GGUF files and adapters come without a config: say that instead
        raise RingmillError(f"{folder} has no config.json; name the folder that holds a model's config and weights")
    fields = Fields(read_json(path), str(path))
    read_quantisation(fields, folder)  # refuses a quantisation that cannot be read
    if inner := _MULTIMODAL.get(str(fields.values.get("model_type"))):
        fields = _text_model(fields, inner)
    model_type = fields.values.get("model_type")
    encoder = ENCODERS.get(str(model_type))
    if encoder and (model_type not in FAMILIES or fields.values.get("use_bidirectional_attention")):
        return _encoder_config(fields, encoder)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        fields.refuse("model_type", f"the supported types are {', '.join({**FAMILIES, **_MULTIMODAL, **ENCODERS})}")
    _check_architectures(fields)
    _check_own_code(fields, FAMILIES[model_type])
    return FAMILIES[model_type].config(fields)


def _encoder_config(fields: Fields, family: EncoderFamily) -> Config:
    endings = ("Model", *("ForMaskedLM", "ForPreTraining", "ForSequenceClassification") * bool(family.head))
    classes = [[family.class_name + ending] for ending in endings]
    fields.allow_values({"architectures": classes}, "use a model that embeds texts or scores pairs")
    _check_own_code(fields, family)
    return family.config(fields)


def _text_model(outer: Fields, model_type: str) -> Fields:
    if not outer.given("text_config"):  # some tools keep the outer type when they save the text model alone
        return outer.updated(model_type=model_type)
    text = Fields({"model_type": model_type} | outer.table("text_config"), f"{outer.where}, in text_config")
    # Files disagree about which of the two says that the head is tied. Unless both deny it, the weights decide.
    untied = outer.values.get("tie_word_embeddings") is False and not text.values.get("tie_word_embeddings")
    return text.updated(architectures=None, tie_word_embeddings=not untied)


def _check_architectures(fields: Fields) -> None:
    """Classifiers, and models with code of their own, use the same model types under other class names."""
    if architectures := fields.values.get("architectures"):
        stems = [name for family in FAMILIES.values() for name in family.class_names]
        known = {f"{stem}{ending}".lower() for stem in stems for ending in _ENDINGS}
        names = architectures if isinstance(architectures, list) else [architectures]
        if not any(str(name).lower() in known for name in names):
            fields.refuse("architectures", f"only these plain language models run: {', '.join(stems)}")


def _check_own_code(fields: Fields, family: Family | EncoderFamily) -> None:
    """A key that transformers ignores is safe to ignore, unless the checkpoint brings a model class to read it."""
    classes = fields.values.get("auto_map")
    if isinstance(classes, dict) and classes.keys() & {
        "AutoModel",
        "AutoModelForCausalLM",
        "AutoModelForSequenceClassification",
    }:
        way_out = "serve this model with its own code; if that is not needed, remove auto_map"
        fields.allow_values(_PHI_3, way_out)
        fields.allow_keys(*family.defaults, family.other_keys, *_PHI_3, _COMMON, _HARMLESS, way_out=way_out)
