"""The code on a model card that loads the export."""

from collections.abc import Iterator

from rltrain.runs.model_card.stage import Stage

_FOLDER = 'folder = "."  # This folder, or its name on the Hub.'


def policy_code() -> list[str]:
    return [
        "import torch",
        "",
        'policy = torch.export.load("policy.pt2").module()  # Maps a batch of observations to the likeliest actions.',
    ]


def language_code(stage: Stage, auto_class: str, is_adapter: bool) -> Iterator[str]:
    """With the template's arguments that the stage trained under, and a place for its system prompt."""
    in_nf4 = is_adapter and stage.get("model.quantization") == "nf4"
    trust = ", trust_remote_code=True" * bool(stage.get("model.trust_remote_code"))
    is_text = auto_class == "AutoModelForCausalLM"
    if is_adapter:
        yield "from peft import PeftModel"
    reader = "AutoTokenizer" if is_text else "AutoProcessor"
    yield from (f"from transformers import {auto_class}, {reader}{', BitsAndBytesConfig' * in_nf4}", "", _FOLDER)
    if in_nf4:
        yield 'nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")  # As it was trained.'
    if is_adapter:
        name = str(stage.get("model.path"))
        revision = f", revision={stage.hub[name]!r}" if stage.hub.get(name) else ""
        yield f"base = {name!r}" + "  # Its path on your machine." * (name not in stage.hub)
        yield f"model = {auto_class}.from_pretrained(base{revision}{trust}{', quantization_config=nf4' * in_nf4})"
        yield "model = PeftModel.from_pretrained(model, folder)"
    else:
        yield f"model = {auto_class}.from_pretrained(folder{trust})"
    yield f"{'tokenizer' if is_text else 'processor'} = {reader}.from_pretrained(folder{trust})"
    if is_text:
        yield from _generation(stage)


def _generation(stage: Stage) -> Iterator[str]:
    system, arguments = stage.get("chat.system_prompt"), stage.get("chat.template_args")
    extra = f", **{arguments!r}" if arguments else ""
    yield from ("", 'messages = [{"role": "user", "content": "Hello"}]')
    if system:
        yield 'system = "..."  # Give the system prompt that it was trained under, which this card does not show.'
        yield 'messages.insert(0, {"role": "system", "content": system})'
    yield f'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"{extra})'
    yield "output = model.generate(**inputs.to(model.device), max_new_tokens=64)"
    yield 'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))'
