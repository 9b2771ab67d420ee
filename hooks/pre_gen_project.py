"""Refuses answers that would give a broken project, before anything is written."""

import difflib
import json
import keyword
import re
import sys
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")

#: The tasks of parts.toml, which has not been copied yet when this hook runs.
TASKS = """
    image_classification text_classification tabular custom causal_lm masked_lm
    token_classification seq2seq object_detection image_text audio_classification forecasting
    preference segmentation text_embedding speech_recognition
""".split()  # noqa: SIM905
#: A package of one of these names would hide, or be hidden by, something that the project imports.
TAKEN = """
    audit cache compare configs docs evaluate export licenses outputs predict prepare samples
    scripts search serve tests train usage
    accelerate aiohttp attr attrs charset_normalizer click cv2 datasets dill faster_coco_eval
    filelock fsspec h5py huggingface_hub hydra hydra_core jinja2 jiwer joblib leather lightning
    lightning_utilities markupsafe
    matplotlib mlflow mypy networkx numpy omegaconf onnx onnxruntime onnxscript
    optuna packaging pandas peft pillow pip psutil pyarrow pytest pytorch_lightning regex requests
    rich ruff sacrebleu safetensors scikit_learn scipy sentencepiece setuptools sklearn soundfile
    soxr submitit sympy tensorboard timm tokenizers torch torchmetrics torchvision tqdm transformers
    triton wandb xxhash yaml
""".split()  # noqa: SIM905


def problem() -> str | None:
    slug, package = ANSWERS["project_slug"], ANSWERS["package_name"]
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", slug):
        return f"project_slug {slug!r} may hold only letters, digits and inner '-', '_' or '.'."
    if any(Path.cwd().iterdir()):
        return f"{Path.cwd()} is not empty. Choose another project_slug or --output-dir."
    remedy = "Set another package_name, such as " + re.sub(r"\W", "_", f"my_{package}") + "."
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", package) or keyword.iskeyword(package):
        return f"Python cannot import a package named {package!r}. {remedy}"
    if package.lower() in (*TAKEN, *sys.stdlib_module_names):
        return f"The name {package!r} belongs to a module or file that the project uses. {remedy}"
    if re.sub(r"\W", "_", slug.lower()) in TAKEN[TAKEN.index("accelerate") :]:
        return f"{slug!r} is the name of a dependency. Set another project_slug."
    known = ["all", *TASKS]
    tasks = re.findall(r"[^,\s]+", ANSWERS["tasks"].lower().replace("-", "_"))
    for task in tasks or [""]:
        if task not in known:
            close = difflib.get_close_matches(task, known, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            return f"There is no task {task!r}. {hint}Choose from: {', '.join(known)}."
    return None


if __name__ == "__main__" and (message := problem()):
    sys.exit(f"Error: {message}")
