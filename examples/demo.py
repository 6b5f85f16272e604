"""Export SmolVLM-256M with PAINT, and describe a real photograph with and without it."""

import transformers
from PIL import Image
from skimage import data

import tokeneng

transformers.logging.set_verbosity_error()
folder = tokeneng.export("smolvlm-256m", "paint", "demo/smolvlm-256m-paint", force=True)
print(f"Exported to {folder}. Describing a photograph of a cup of coffee...")
answer = tokeneng.run(folder, Image.fromarray(data.coffee()), "Describe this image.", max_new_tokens=80, compare=True)
print(f"\nBase:\n{answer.base.text}\n\nMitigated:\n{answer.text}")
