"""Text to image, with the models of Flux.1 schnell at their real width and 42% of their depth."""

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from transformers import T5Config, T5EncoderModel

from bench.workloads.job import Job, random_host_model, weight_bytes
from bench.workloads.language import random_tokens, unread_embedding_bytes

_SIZES = ((1024, 1024), (1024, 1024), (768, 1344))
_TINY_SIZES = ((32, 32), (32, 32), (16, 48))
_PROMPT_TOKENS = 512
_STEPS_AN_IMAGE = 4
_LATENT_CHANNELS = 16
_PIXELS_A_TOKEN = 16  # Each way: the VAE's eight, in patches of two.


def _text_encoder(tiny: bool) -> torch.nn.Module:
    width, feed_forward, layers, vocabulary = (64, 64, 2, 512) if tiny else (4096, 10240, 10, 32128)
    config = T5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_ff=feed_forward,
        num_layers=layers,
        num_heads=width // 64,
        feed_forward_proj="gated-gelu",
    )
    return T5EncoderModel(config).encoder


def _transformer(tiny: bool) -> torch.nn.Module:
    if tiny:
        return FluxTransformer2DModel(
            num_layers=2, num_single_layers=2, num_attention_heads=1, joint_attention_dim=64
        )
    return FluxTransformer2DModel(num_layers=8, num_single_layers=16)


def _vae(tiny: bool) -> torch.nn.Module:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32,) * 4 if tiny else (128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=_LATENT_CHANNELS,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def load_pipeline(tiny: bool) -> torch.nn.Module:
    """14 GB of models in pageable host memory, where `from_pretrained` leaves them."""
    return torch.nn.ModuleDict(
        {
            "text_encoder": random_host_model(lambda: _text_encoder(tiny)),
            "transformer": random_host_model(lambda: _transformer(tiny)),
            "vae": random_host_model(lambda: _vae(tiny)),
        }
    )


def _draw(
    pipeline: torch.nn.Module, prompt: torch.Tensor, size: tuple[int, int], seed: int
) -> torch.Tensor:
    """The calls that FluxPipeline makes. Noise stands in for CLIP's pooled embedding."""
    text = pipeline.text_encoder(input_ids=prompt, use_cache=False).last_hidden_state
    rows, columns = (pixels // _PIXELS_A_TOKEN for pixels in size)
    config, generator = pipeline.transformer.config, torch.Generator().manual_seed(seed)
    latents = torch.randn(1, rows * columns, config.in_channels, generator=generator).to(text)
    pooled = torch.randn(1, config.pooled_projection_dim, generator=generator).to(text)
    places = torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).to(text)
    text_places = text.new_zeros(text.shape[1], 3)
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(_STEPS_AN_IMAGE, device=text.device)
    scheduler.set_begin_index(0)
    for timestep in scheduler.timesteps:
        velocity = pipeline.transformer(
            hidden_states=latents,
            encoder_hidden_states=text,
            pooled_projections=pooled,
            timestep=timestep.expand(1).to(latents.dtype) / 1000,
            img_ids=places,
            txt_ids=text_places,
            return_dict=False,
        )[0]
        latents = scheduler.step(velocity, timestep, latents, return_dict=False)[0]
    patches = latents.view(1, rows, columns, _LATENT_CHANNELS, 2, 2).permute(0, 3, 1, 4, 2, 5)
    return pipeline.vae.decode(patches.reshape(1, _LATENT_CHANNELS, 2 * rows, 2 * columns)).sample


def generate(job: Job) -> None:
    """Two images of 1,024 pixels a side, then one of 768 by 1,344. A step is an image."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each new size.
    pipeline = load_pipeline(job.tiny)
    job.place(pipeline, job.device)
    encoder, sizes = pipeline.text_encoder, _TINY_SIZES if job.tiny else _SIZES
    prompts = [random_tokens(job, encoder, _PROMPT_TOKENS, seed) for seed in range(job.steps)]
    job.traffic.held_bytes = weight_bytes(pipeline)
    job.traffic.unread_bytes = weight_bytes(pipeline.vae.encoder)
    job.traffic.unread_bytes += unread_embedding_bytes(encoder, prompts[0])
    job.on_loaded(pipeline)
    with torch.no_grad():
        for index, prompt in enumerate(prompts):
            job.finish_step(_draw(pipeline, prompt, sizes[index % len(sizes)], seed=index))
