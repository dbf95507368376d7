"""The built-in generator before its supervised training: a fitted codec and a random transformer."""

import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from rich.progress import track
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from dynsc.config.model import ClipShape
from dynsc.generators.codec import ClipCodec
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.builtin.clips import ShapeClips
from dynsc_trainer.builtin.subjects import MAX_SUBJECTS, SUBJECTS

TEXT_WIDTH = 32
CODEC_CLIP = ClipShape(frames=21, height=64, width=64, fps=4)
CODEC_BATCH = 64
KL_WEIGHT = 1e-3


def create_untrained_pipeline(device: torch.device, codec_steps: int, codec_clips: int) -> WanPipeline:
    """Return a pipeline whose codec is fitted on `codec_clips` clips for `codec_steps` steps."""
    torch.manual_seed(0)
    tokenizer = _create_tokenizer()
    text_encoder = UMT5EncoderModel(
        UMT5Config(vocab_size=len(tokenizer), d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    )
    codec = _fit_codec(device, codec_steps, codec_clips)
    transformer = WanTransformer3DModel(
        num_layers=5,
        num_attention_heads=4,
        attention_head_dim=48,
        ffn_dim=512,
        in_channels=codec.config.z_dim,
        out_channels=codec.config.z_dim,
        text_dim=TEXT_WIDTH,
        freq_dim=128,
        rope_max_seq_len=128,
    )
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    return WanPipeline(tokenizer, text_encoder, codec, scheduler, transformer)


def _create_tokenizer() -> PreTrainedTokenizerFast:
    """Use one token per subject, since a random text encoder could not bind a color to its shape."""
    names = [" ".join(subject) for subject in SUBJECTS]
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *names])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(names)), behavior="removed", invert=True)
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=MAX_SUBJECTS + 1,
    )


def _fit_codec(device: torch.device, steps: int, clip_count: int) -> ClipCodec:
    renderer = ShapeClips(device)
    chunks = [
        renderer.sample_clips(min(1024, clip_count - start), CODEC_CLIP, derive_seed("codec", start))[0]
        for start in range(0, clip_count, 1024)
    ]
    clips = torch.cat(chunks).permute(0, 4, 1, 2, 3)
    codec = ClipCodec().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(codec.parameters(), weight_decay=0, fused=True)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.05)
    for _ in track(range(steps), "Fitting the codec"):
        pixels = clips[torch.randint(len(clips), (CODEC_BATCH,), device=device)] / 127.5 - 1
        with torch.autocast(device.type, torch.bfloat16):
            posterior = codec.encode(pixels).latent_dist
            error = codec.decode(posterior.sample(), return_dict=False)[0] - pixels
        kl_divergence = (posterior.mean**2 + posterior.var - 1 - posterior.logvar).mean() / 2
        (error.abs().mean() + 4 * error.square().mean() + KL_WEIGHT * kl_divergence).backward()
        torch.nn.utils.clip_grad_norm_(codec.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        lr_scheduler.step()
    with torch.no_grad():
        latents = codec.encode(clips[:512] / 127.5 - 1).latent_dist.mode().transpose(0, 1).flatten(1)
    # One scale for all channels, so that a channel the codec left unused is not amplified into noise.
    std = latents.var(1).mean().sqrt().item()
    codec.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=[std] * len(latents))
    return codec.to("cpu", memory_format=torch.contiguous_format)
