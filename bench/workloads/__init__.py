"""Ordinary PyTorch programs with seeded random weights. None of them knows about forefetch."""

from collections.abc import Callable

from bench.workloads import diffusion, graphs, image, language, random_bytes
from bench.workloads.job import Job

WORKLOADS: dict[str, Callable[[Job], None]] = {
    "prefill": language.prefill,
    "prefill-16k": language.long_prefill,
    "decode": language.decode,
    "fits": language.decode,
    "train": language.train,
    "beyond-card": language.beyond_card,
    "moe": language.mixture_of_experts,
    "chat": language.chat,
    "image": image.generate,
    "denoise": diffusion.denoise,
    "pipeline": diffusion.pipeline,
    "pretrained": language.pretrained_prefill,
    "pretrained-decode": language.pretrained_decode,
    "pretrained-denoise": diffusion.pretrained_denoise,
    "requests": language.requests,
    "long-decode": language.decode,
    "random-bytes": random_bytes.multiply,
    "captured-prefill": graphs.captured_prefill,
    "captured-denoise": diffusion.captured_denoise,
    "captured-fits": graphs.captured_short_pass,
    "compiled-decode": graphs.compiled_decode,
}
# Each writes a model to the job's folder.
SAVERS: dict[str, Callable[[Job], None]] = {
    "llama": language.save_llama,
    "wan": diffusion.save_denoiser,
}
