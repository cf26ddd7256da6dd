#!/usr/bin/env python3
"""Converts a folder's pytorch_model.bin, or its shards, to the safetensors files that dstrain reads.

It needs the Python packages torch and safetensors. The pickles are opened with weights_only, so no code in
them runs. They are left as they are, and only one is in memory at a time.
"""

import argparse
import json
import pickle
import shutil
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

try:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file
except ImportError as missing:
    sys.exit(f"error: {missing}. Install what the conversion needs: pip install torch safetensors numpy")

PICKLE = "pytorch_model.bin"
WEIGHTS = "model.safetensors"
INDEX = ".index.json"
# Output layers, which give way to the tensor that they are tied to.
HEADS = ("lm_head.", "cls.predictions.decoder.")
COMPANIONS = ("*config.json", "tokenizer.*", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.*")


class BadInput(Exception):
    pass


def find_pickles(folder: Path) -> list[Path]:
    if (folder / PICKLE).is_file():
        return [folder / PICKLE]
    index = folder / (PICKLE + INDEX)
    if not index.is_file():
        raise BadInput(f"{folder} has no {PICKLE} or {index.name}")
    try:
        shards = [
            folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInput(f'{index} is not JSON with a "weight_map" from tensors to files: {error}') from error
    if not shards:
        raise BadInput(f"{index} lists no tensors")
    for shard in shards:
        if shard.parent != folder or not shard.is_file():
            raise BadInput(f"{index} lists {shard}, which is not a file beside it; download it again")
    return shards


def load(file: Path) -> dict[str, torch.Tensor]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise BadInput(
            f"{file} is damaged, or holds Python objects besides tensors, which are not safe to load. "
            "Save the weights alone, with torch.save(model.state_dict(), ...)"
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise BadInput(f"{file} is damaged or cut short ({error!r}); download it again") from error
    is_tensors = isinstance(state, dict) and all(isinstance(x, torch.Tensor) for x in state.values())
    if not is_tensors or not state:
        raise BadInput(f"{file} is not a map from names to tensors; save model.state_dict() alone")
    return dict(state)


def untie(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors holds no shared memory. A tied output layer is left out, as Transformers leaves it out,
    and any other tensor that shares memory gets its own."""

    def identity(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    originals = {identity(tensor): name for name, tensor in state.items() if not name.startswith(HEADS)}
    users: dict[int, int] = defaultdict(int)
    kept = {}
    for name, tensor in state.items():
        if name.startswith(HEADS) and identity(tensor) in originals:
            print(f"{name} is left out: it is tied to {originals[identity(tensor)]}")
        else:
            kept[name] = tensor.detach()
            users[tensor.untyped_storage().data_ptr()] += 1
    return {
        name: (x.clone() if users[x.untyped_storage().data_ptr()] > 1 else x).contiguous()
        for name, x in kept.items()
    }


def write_weights(pickles: list[Path], folder: Path) -> list[str]:
    """Returns the files' names, with the one that a reader opens first at the end."""
    count = len(pickles)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else [WEIGHTS]
    weight_map: dict[str, str] = {}
    total_size = 0
    for file, name in zip(pickles, names, strict=True):
        tensors = untie(load(file))
        save_file(tensors, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    if count == 1:
        return names
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / (WEIGHTS + INDEX)).write_text(json.dumps(index, indent=2) + "\n")
    return [*names, WEIGHTS + INDEX]


def convert(source: Path, target: Path) -> None:
    pickles = find_pickles(source)
    for name in (WEIGHTS, WEIGHTS + INDEX):
        if (target / name).exists():
            raise BadInput(f"{target / name} exists already; remove it, or name another output folder")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=target) as staging:
        names = write_weights(pickles, Path(staging))
        for file in {file for pattern in COMPANIONS for file in source.glob(pattern)}:
            if not (target / file.name).exists():
                shutil.copyfile(file, target / file.name)
        for name in names:
            shutil.copymode(pickles[0], Path(staging, name))
            Path(staging, name).rename(target / name)
    print(f"wrote {target / names[-1]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"the folder that holds {PICKLE}")
    parser.add_argument(
        "output", type=Path, nargs="?", help="another folder to write to, with the config and the tokenizer"
    )
    arguments = parser.parse_args()
    source = (
        arguments.folder.parent if arguments.folder.name in (PICKLE, PICKLE + INDEX) else arguments.folder
    )
    try:
        convert(source, arguments.output or source)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (OSError, SafetensorError) as error:
        print(f"error: {error}. Name an output folder that can be written and has room", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
