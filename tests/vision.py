"""Tiny multimodal models, and the right answers for chats with images, by transformers + PEFT."""

import base64
import importlib
import io
import json
import random
import sys
from types import SimpleNamespace
from unittest import mock

import PIL.Image
import torch
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer
from transformers.image_utils import load_image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from tests.model_configs import (
    GEMMA,
    GEMMA4_DENSE,
    GEMMA4_E,
    MINISTRAL3,
    QWEN35,
    QWEN_EXPERTS,
    QWEN_TOWER,
    TOWER,
)
from tests.tiny import TOLERANCE, byte_tokenizer, reference_model, save_model

IMAGE, START, END, BREAK = TOKENS = "[IMG]", "<start>", "[IMG_END]", "[IMG_BREAK]"
IMAGE_ID, START_ID, END_ID = 258, 259, 260
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
STRONG = {"initializer_range": 0.3, "num_hidden_layers": 2}
PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
QWEN = (
    "Qwen2VLImageProcessor",
    PATCHES | {"merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 4096}},
    START + IMAGE + END,
)


def qwen(kind, text, sections, **tower):
    rope = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": sections}
    tower = QWEN_TOWER | PATCHES | {"depth": 3, "initializer_range": 0.3} | tower
    outer = {"vision_config": tower, "image_token_id": IMAGE_ID, "vision_start_token_id": START_ID}
    return kind, text | {"rope_parameters": rope}, outer, *QWEN


def gemma4(text):
    tower = TOWER | STRONG | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}
    tower |= {"position_embedding_size": 128, "use_clipped_linears": True}
    ids = {"image_token_id": IMAGE_ID, "boi_token_id": START_ID, "eoi_token_id": END_ID}
    outer, options = {"vision_config": tower} | ids, {"patch_size": 4, "max_soft_tokens": 70}
    return "gemma4", text | {"pad_token_id": 3}, outer, "Gemma4ImageProcessor", options, IMAGE


HYBRID, DEEP = QWEN35 | {"head_dim": 32}, {"deepstack_visual_indexes": [0, 2]}
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
# By name: the class, its text and other fields, its image processor and options, and its marker.
MODELS = {
    "qwen3.5": qwen("qwen3_5", HYBRID, [2, 1, 1]),
    "qwen3.5-moe": qwen("qwen3_5_moe", HYBRID | QWEN_EXPERTS, [2, 1, 1]),
    "qwen3-vl": qwen("qwen3_vl", {"num_hidden_layers": 3}, [2, 1, 1], **DEEP),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", MOE, [2, 1, 1], **DEEP),
    "qwen2.5-vl": qwen(
        "qwen2_5_vl", {"num_attention_heads": 4, "head_dim": 10}, [1, 2, 2], window_size=16,
        fullatt_block_indexes=[1],
    ),
    "gemma3": (
        "gemma3", GEMMA,
        {
            "vision_config": TOWER | STRONG | {"image_size": 48, "patch_size": 4},
            "mm_tokens_per_image": 36, "image_token_index": IMAGE_ID, "boi_token_index": START_ID,
            "eoi_token_index": END_ID,
        },
        "Gemma3ImageProcessor", {"size": {"height": 48, "width": 48}}, START,
    ),
    "gemma4-e": gemma4(GEMMA4_E),
    "gemma4-dense": gemma4(GEMMA4_DENSE | {"use_bidirectional_attention": "vision"}),
    "mistral3": (
        "mistral3", MINISTRAL3 | {"model_type": "ministral3"},
        {
            "vision_config": TOWER | STRONG
            | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4, "image_size": 64},
            "image_token_index": IMAGE_ID,
        },
        "PixtralImageProcessor", {"patch_size": 4, "size": {"longest_edge": 64}}, IMAGE,
    ),
}  # fmt: skip


def save_vision_model(folder, name):
    kind, text, outer, processor, options, marker = MODELS[name]
    save_model(folder, kind, outer=outer, **text)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": processor} | options)
    )
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(TOKENS)})
    tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, size=(56, 40), mode="RGB", kind="PNG", **options):
    """A file of random pixels."""
    pixels = random.Random(seed).randbytes(4 * size[0] * size[1])
    image = PIL.Image.frombytes("RGBA", size, pixels).convert(mode)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat(*urls):
    """A turn for each image."""
    messages = []
    for url in urls:
        image = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
        parts = [{"type": "text", "text": "See:\n"}, image, {"type": "text", "text": "What is it?"}]
        messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": "Noise"}]
    return messages[:-1]


def processor_class(config):
    if config.model_type != "mistral3":
        return PROCESSOR_MAPPING[type(config)]
    package = "transformers.models.pixtral"  # whose processor imports torchvision, through this:
    with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": mock.Mock()}):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


@torch.no_grad()
def expected(model, adapter, files, output, **options):
    """The prompt's tokens for `chat`, and the log-probabilities at each token of `output`."""
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    images = [load_image(data_url(data)) for data in files]
    processor = AutoImageProcessor.from_pretrained(model, backend="pil", **options)
    fixed = {"patch_size": 8} if config.model_type == "mistral3" else {}  # as its processor passes
    made = processor(images, return_tensors="pt", **fixed)
    messages = chat(*[""] * len(files))
    for message in messages[::2]:
        message["content"][1] = {"type": "image"}
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    # Most processors need torchvision to be made, but their rule for placeholders does not.
    own = SimpleNamespace(
        image_processor=processor, image_token=IMAGE, boi_token=START, eoi_token=END, patch_size=4,
        spatial_merge_size=2, image_break_token=BREAK, image_end_token=END,
        full_image_sequence=f"\n\n{START}{IMAGE * 36}{END}\n\n",
    )  # fmt: skip
    replacement = processor_class(config).replace_image_token
    first, *others = text.split(START if config.model_type == "gemma3" else IMAGE)
    text = first + "".join(replacement(own, made, i) + rest for i, rest in enumerate(others))
    prompt = tokenizer.encode(text, add_special_tokens=False)
    ids = torch.tensor([prompt + output[:-1]])
    inputs = {name: value for name, value in made.items() if not name.startswith("num_")}
    if config.model_type != "mistral3":
        name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == IMAGE_ID).long()
    logits = reference_model(model, adapter)(input_ids=ids, **inputs).logits
    return prompt, logits[0, -len(output) :].log_softmax(-1)


SWITCHES = "return_token_ids", "return_tokens_as_token_ids", "ignore_eos"
ASK = {
    "temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 5,
    "logit_bias": dict.fromkeys(map(str, range(258, 262)), -100),
    "extra_body": dict.fromkeys(SWITCHES, True),
}  # fmt: skip


def ask(client, name, *urls, **fields):
    return getattr(client, "openai", client).chat.completions.create(
        model=name, messages=chat(*urls), **ASK | fields
    )


def assert_right(answer, model, adapter, files, **options):
    choice = answer.choices[0]
    prompt, logprobs = expected(model, adapter, files, choice.token_ids, **options)
    assert answer.usage.prompt_tokens == len(prompt)
    for found, row in zip(choice.logprobs.content, logprobs.tolist(), strict=True):
        errors = [top.logprob - row[int(top.token.split(":")[1])] for top in found.top_logprobs]
        assert max(map(abs, errors)) < TOLERANCE, adapter
