"""A random VideoAlign checkpoint of the real classes, with the released layout and key names."""

import json

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

TEMPLATE = "look <|VQ_reward|> motion <|MQ_reward|> text {text_prompt} <|TA_reward|>"
NORMALIZATION = {"VQ_mean": 3.0, "VQ_std": 2.0, "MQ_mean": 1.0, "MQ_std": 0.5, "TA_mean": -2.0, "TA_std": 4.0}
SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
WORDS = [*SPECIAL_TOKENS, "?", "look", "motion", "text", "red", "blue", "disc", "assistant"]
CHAT_TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'video' %}"
    "<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)


def save_base_model(directory):
    """Save a Qwen2-VL's configuration and processor, and return the configuration."""
    backend = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL_TOKENS)
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend),
        transformers.Qwen2VLVideoProcessor(),
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
    config = transformers.Qwen2VLConfig(
        text_config={
            "vocab_size": 32,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
            "bos_token_id": None,
            "eos_token_id": None,
            "initializer_range": 0.3,
        },
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        vision_start_token_id=0,
        vision_end_token_id=1,
        image_token_id=2,
        video_token_id=3,
    )
    config.save_pretrained(directory)
    return config


def create_tiny_videoalign(directory):
    """Save the checkpoint in `directory`, and return its peft model, which has the head `rm_head`."""
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(save_base_model(directory / "base"))
    model.resize_token_embeddings(len(WORDS) + 3, mean_resizing=False)
    model.rm_head = torch.nn.Linear(16, 1, bias=False)
    lora = LoraConfig(target_modules=r".*language_model.*_proj", r=2, lora_alpha=4, init_lora_weights=False)
    model = get_peft_model(model, lora).eval()
    weights = {
        key.replace("model.language_model.", "model.").replace("model.model.visual.", "model.visual."): tensor
        for key, tensor in model.state_dict().items()
    }
    (directory / "checkpoint-10").mkdir()
    torch.save(weights, directory / "checkpoint-10" / "model.pth")
    config = {
        "data_config": {"fps": 2, "max_frame_pixels": 56 * 84, "prompt_template_type": "detailed_special"},
        "model_config": {
            "model_name_or_path": str(directory / "base"),
            "output_dim": 1,
            "use_special_tokens": True,
        },
        "peft_lora_config": {"lora_r": 2, "lora_alpha": 4},
        "inference_config": NORMALIZATION,
    }
    (directory / "model_config.json").write_text(json.dumps(config))
    (directory / "prompt_template.py").write_text(f"DETAILED_PROMPT_WITH_SPECIAL_TOKEN = {TEMPLATE!r}\n")
    return model
