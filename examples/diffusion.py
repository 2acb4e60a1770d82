"""Runs a diffusion pipeline that is larger than the GPU memory it is given.

    forefetch run --gpu-budget 1GiB -- python examples/diffusion.py [MODEL]

Nothing here knows about forefetch, and no offloading is enabled. MODEL is a text-to-image
pipeline's Hugging Face name or folder; without one, a 1.6 GB DiT with random weights stands in.
"""

import sys

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DiffusionPipeline,
    DiTPipeline,
    DiTTransformer2DModel,
)

torch.manual_seed(0)
if sys.argv[1:]:
    pipeline = DiffusionPipeline.from_pretrained(
        sys.argv[1], dtype=torch.bfloat16, device_map="cuda"
    )
    images = pipeline("A lighthouse at dawn").images
else:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        transformer, vae = DiTTransformer2DModel(out_channels=8).eval(), AutoencoderKL().eval()
    torch.set_default_dtype(torch.float32)
    pipeline = DiTPipeline(transformer, vae, DDIMScheduler()).to("cuda")
    images = pipeline(class_labels=[437], num_inference_steps=20).images

images[0].save("image.png")
print("Wrote image.png")
