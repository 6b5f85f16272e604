"""Export SmolVLM-256M with the self-check, and show a real photograph's caption before and after it."""

import transformers
from PIL import Image
from skimage import data

import tokeneng
from tokeneng.inference.reviews import explain

transformers.logging.set_verbosity_error()
folder = tokeneng.export("smolvlm-256m", "check", "demo/smolvlm-256m-check", force=True)
print(f"Exported to {folder}. Describing a photograph of a motorcycle in a workshop...")
answer = tokeneng.run(folder, Image.fromarray(data.stereo_motorcycle()[0]), "Describe this image in detail.")
print(f"\nBefore:\n{answer.untrimmed}\n\nAfter:\n{answer.text}\n\n{explain(answer)}")
