"""Video diffusion from diffusers."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from transformers import LlamaConfig, LlamaModel

from bench.workloads.capture import captured
from bench.workloads.job import Job, random_model
from bench.workloads.language import random_tokens, shape, unread_embedding_bytes
from bench.workloads.saved import save_weights

_DENOISER_LAYERS = 18
_LATENT_CHANNELS = 16
_PROMPT_TOKENS = 512
_SCHEDULE_STEPS = 50
_STEPS_A_PROMPT = 4


def _denoiser(job: Job, layers: int) -> torch.nn.Module:
    """Blocks of Wan 2.1 14B, 0.7 GB each."""
    tiny = {"num_attention_heads": 1, "ffn_dim": 64, "text_dim": 256} if job.tiny else {}
    return random_model(lambda: WanTransformer3DModel(num_layers=layers, **tiny), job.device)


def _noise(job: Job, *size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, generator=generator).to(job.device, torch.bfloat16)


def _latents(job: Job, frames: int) -> torch.Tensor:
    """Noise for 480 by 832 pixels: 1,560 tokens a frame."""
    return _noise(job, 1, _LATENT_CHANNELS, frames, *((4, 4) if job.tiny else (60, 104)))


def _guided(denoiser: torch.nn.Module, text: torch.Tensor) -> Callable[..., torch.Tensor]:
    """From latents and a timestep to their velocity."""
    return lambda latents, timestep: denoiser(latents, timestep, text, return_dict=False)[0]


def _sample(
    predict: Callable[..., torch.Tensor], latents: torch.Tensor, steps: int
) -> Iterator[torch.Tensor]:
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(steps, device=latents.device)
    scheduler.set_begin_index(0)
    for timestep in scheduler.timesteps:
        velocity = predict(latents, timestep.expand(1))
        latents = scheduler.step(velocity, timestep, latents, return_dict=False)[0]
        yield latents


def _denoising_steps(job: Job, denoiser: torch.nn.Module, *, capture: bool = False) -> None:
    text = _noise(job, 1, _PROMPT_TOKENS, denoiser.config.text_dim)
    start = _latents(job, frames=3)
    predict = _guided(denoiser, text)
    with torch.no_grad():
        if capture:
            predict = captured(predict, start, torch.ones(1, device=job.device))
        job.on_loaded(denoiser)
        for latents in islice(_sample(predict, start, _SCHEDULE_STEPS), job.steps):
            job.finish_step(latents)


def denoise(job: Job) -> None:
    """A 13 GB video transformer samples 4,680 tokens. A step is one denoising step."""
    _denoising_steps(job, _denoiser(job, _DENOISER_LAYERS))


def captured_denoise(job: Job) -> None:
    """`denoise`, with the transformer captured in a CUDA graph. A step replays it once."""
    _denoising_steps(job, _denoiser(job, _DENOISER_LAYERS), capture=True)


def save_denoiser(job: Job) -> None:
    """Saves the model of `denoise`."""
    denoiser = _denoiser(job, _DENOISER_LAYERS)
    denoiser.save_config(job.folder)
    save_weights(denoiser, job.folder, "diffusion_pytorch_model")


def pretrained_denoise(job: Job) -> None:
    """`denoise`, with the model loaded from files by `device_map`."""
    denoiser = WanTransformer3DModel.from_pretrained(
        job.folder, dtype=torch.bfloat16, device_map=job.device
    )
    _denoising_steps(job, denoiser)


def pipeline(job: Job) -> None:
    """Encodes a prompt (4.6 GB), denoises four times (6.1 GB) and decodes. A step is a prompt."""
    config = LlamaConfig(
        **shape(job, width=4096, feed_forward=14_336, layers=10, vocabulary=32_000)
    )
    encoder = random_model(lambda: LlamaModel(config), job.device)
    denoiser = _denoiser(job, layers=8)
    channels = (32,) * 4 if job.tiny else (128, 256, 512, 512)
    decoder = random_model(
        lambda: AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=channels,
            latent_channels=_LATENT_CHANNELS,
        ),
        job.device,
    )
    prompts = [random_tokens(job, encoder, _PROMPT_TOKENS, seed) for seed in range(job.steps)]
    start = _latents(job, frames=2)
    job.traffic.unread_bytes = unread_embedding_bytes(encoder, prompts[0])
    job.on_loaded(denoiser)
    with torch.no_grad():
        for prompt in prompts:
            text = encoder(prompt, use_cache=False).last_hidden_state
            *_, latents = _sample(_guided(denoiser, text), start, _STEPS_A_PROMPT)
            job.finish_step(decoder.decode(latents[:, :, 0]).sample)
