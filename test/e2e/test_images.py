"""Folders of images and the ImageNet ResNets: against Transformers, across splits, and as a user runs."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import FP32, assert_identical, assert_matches, layout
from PIL import Image
from safetensors.torch import save_file
from test_resnet import JOB as CIFAR_JOB
from test_resnet import SEED, SGD, philox, sample_order
from torch.nn import functional

JOB = {key: value for key, value in CIFAR_JOB.items() if key != "model.name"} | FP32
JOB |= {"model.pretrained": "start", "data.train": "photos", "gradient_clipping": 0, "train.max_steps": 3}
CLASSES = ["<b>caf\u00e9", "dog", "\u732b"]
# Its sides are 17, 9 and 5 in turn, so that every stride meets an odd one.
SIDE, STORED = 34, 38
SHAPES = {
    "basic": {"layer_type": "basic", "hidden_sizes": [8, 16], "depths": [2, 1]},
    "bottleneck": {"hidden_sizes": [32, 64], "depths": [2, 2]},
    "early strides": {
        "hidden_sizes": [32, 32],
        "depths": [1, 1],
        "downsample_in_bottleneck": True,
        "downsample_in_first_stage": True,
    },
}


def write_photos(folder, count, seed=0):
    """Tinted noise of mixed sizes and formats. Returns the paths in the order in which dstrain reads them."""
    random = np.random.default_rng(seed)
    paths = []
    for number in range(count):
        label = number % len(CLASSES)
        pixels = random.integers(160, size=(*random.integers(30, 70, size=2), 3), dtype=np.uint8)
        pixels[..., label] += 90
        paths.append(folder / CLASSES[label] / f"{seed}-{number:03}.{('png', 'JPG')[number % 2]}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(paths[-1])
    return paths


def save_resnet(folder, shape, classes=CLASSES):
    """Most ReLUs are open or shut for all pixels, for the reason that test_resnet.py gives."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, id2label=dict(enumerate(classes)), **SHAPES[shape])
    model = transformers.ResNetForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data = 0.1 + 0.01 * torch.randn_like(module.weight)
            module.bias.data += torch.where(torch.rand_like(module.bias) < 0.25, -20, 1)
            module.running_mean += 0.1 * torch.randn_like(module.bias)
    model.save_pretrained(folder)
    preprocessor = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": SIDE, "resample": 3}
    preprocessor |= {"crop_pct": 0.875, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model


def augmented(path, index, step):
    """What docs/images.md says that training sees."""
    image = Image.open(path)
    size = [STORED * length // min(image.size) for length in image.size]
    left, top = ((length - SIDE) // 2 - (STORED - SIDE) // 2 for length in size)
    image = image.resize(size, Image.Resampling.BICUBIC).crop((left, top, left + STORED, top + STORED))
    stored = (torch.tensor(np.array(image)) / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor(
        [0.2, 0.25, 0.3]
    )

    def within(word, least, most):
        return least + word % (most - least + 1)

    words = philox(SEED, (0, index, 0, step))
    height = within(words[3], 3 * STORED // 5, STORED)
    width = within(words[2] // 2, 3 * height // 4, min(4 * height // 3, STORED))
    crop = stored.narrow(0, within(words[0], 0, STORED - height), height)
    crop = crop.narrow(1, within(words[1], 0, STORED - width), width).permute(2, 0, 1)
    crop = functional.interpolate(crop[None], (SIDE, SIDE), mode="bilinear")[0]
    return crop.flip(2) if words[2] % 2 else crop


@pytest.mark.parametrize("shape", SHAPES)
def test_twenty_steps_give_the_losses_and_weights_of_transformers(dstrain, build_dir, shape):
    paths = write_photos(dstrain.folder / "photos", 20)
    model = save_resnet(dstrain.folder / "start", shape).train()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    run = dstrain.train({"train.max_steps": 20, "optimizer.params.lr": 0.01}, base=JOB)

    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, **SGD | {"lr": 0.01})
    losses, norms = [], []
    for step, chosen in enumerate(sample_order(build_dir, samples=20, seed=SEED, batch_size=8, steps=20)):
        inputs = torch.stack([augmented(paths[index], index, step) for index in chosen])
        loss = model(inputs, labels=torch.tensor(chosen) % len(CLASSES)).loss
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad.double() for p in model.parameters()]).item())
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(run.series("loss"), losses, rtol=1e-5)
    np.testing.assert_allclose(run.series("grad_norm"), norms, rtol=1e-4)
    expected = {name: value for name, value in model.state_dict().items() if "num_batches" not in name}
    assert run.weights.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(run.weights[name], value, rtol=1e-5, atol=1e-5, err_msg=name)
    stem = "resnet.embedder.embedder.convolution.weight"  # Its gradient has come through the pooling.
    decayed = start[stem] * (expected[stem] * start[stem]).sum() / start[stem].square().sum()
    assert (
        np.abs(run.weights[stem] - expected[stem].numpy()).max()
        < 0.02 * (expected[stem] - decayed).abs().max()
    )


# Epochs of 8, 8 and 3 images. The last leaves one micro-batch of 2 half full, and two empty.
FOLDERS = {"data.train": "photos", "data.eval": "photos", "train.max_steps": 5}


@pytest.fixture(scope="module")
def one_rank(shared_dstrain):
    """Its head replaces one of as many other classes. One training image is a copy of a held-out one."""
    write_photos(shared_dstrain.folder / "photos" / "train", 19)
    held_out = write_photos(shared_dstrain.folder / "photos" / "val", 7, seed=1)
    shutil.copy(held_out[1], shared_dstrain.folder / "photos" / "train" / "dog" / "copy.jpeg")
    save_resnet(shared_dstrain.folder / "start", "basic", classes=["a", "b", "c"])
    return shared_dstrain.train(FOLDERS, layout(0, accumulation=4), base=JOB)


def test_a_copy_of_a_held_out_image_is_left_out_and_the_head_is_new(one_rank):
    assert one_rank.series("samples") == [8, 16, 19, 27, 35]
    assert "the same image: photos/train/dog/copy.jpeg" in one_rank.stdout
    assert "newly initialised: classifier.1" in one_rank.stdout


@pytest.mark.parametrize(("stage", "mimic_gpu"), [(0, False), (1, False), (2, True), (3, False)])
def test_the_split_does_not_matter_at_equal_micro_batches(shared_dstrain, one_rank, stage, mimic_gpu):
    split = layout(stage, accumulation=2) | {"debug.mimic_gpu": mimic_gpu}
    run = shared_dstrain.train(FOLDERS, split, base=JOB, ranks=2)
    assert_matches(run, one_rank)
    for name, value in one_rank.weights.items():
        np.testing.assert_allclose(run.weights[name], value, rtol=1e-5, atol=1e-6, err_msg=name)
    assert run.summary["eval"] == pytest.approx(one_rank.summary["eval"], rel=1e-5)


def test_a_run_resumes_from_the_cache_without_its_starting_weights(shared_dstrain, one_rank):
    shutil.copytree(shared_dstrain.folder / "start", shared_dstrain.folder / "lent")
    job = FOLDERS | layout(0, accumulation=4) | {"model.pretrained": "lent", "train.output_dir": "resumed"}
    job |= {"data.require_cache": True, "model.name": "resnet"}
    shared_dstrain.train(job, {"train.stop_after_step": 2}, base=JOB)
    shutil.rmtree(shared_dstrain.folder / "lent")
    assert_identical(shared_dstrain.train(job, base=JOB), one_rank)


def test_the_pipeline_loads_the_model_and_gives_our_labels_and_scores(shared_dstrain, one_rank):
    folder, model = shared_dstrain.folder / "photos" / "val", one_rank.folder / "model"
    pipeline = transformers.pipeline("image-classification", model=str(model), device="cpu")
    paths = sorted(folder.glob("*/*"))
    theirs = [{c["label"]: c["score"] for c in pipeline(Image.open(path), top_k=3)} for path in paths]
    truths = [path.parent.name for path in paths]
    loss = -np.mean([np.log(scores[truth]) for scores, truth in zip(theirs, truths, strict=True)])
    accuracy = 100 * np.mean(
        [next(iter(scores)) == truth for scores, truth in zip(theirs, truths, strict=True)]
    )
    assert one_rank.summary["eval"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert one_rank.summary["eval"]["accuracy"] == pytest.approx(accuracy)

    run = shared_dstrain.run("predict", "--model", model, "--image", paths[0], "--json", "--top", 3)
    ours = {candidate["text"]: candidate["probability"] for candidate in json.loads(run.stdout)["candidates"]}
    assert ours == pytest.approx(theirs[0], abs=1e-6)


def test_a_folder_or_a_list_of_images_is_labelled_as_in_evaluation(shared_dstrain, one_rank):
    def predict(source):
        return shared_dstrain.run("predict", "--model", one_rank.folder, "--input", source)

    lines = [json.loads(line) for line in predict("photos/val").stdout.splitlines()]
    right = [line["label"] == line["id"].split("/")[0] for line in lines]
    assert len(right) == 7
    assert 100 * np.mean(right) == pytest.approx(one_rank.summary["eval"]["accuracy"])

    listed = shared_dstrain.folder / "list.txt"
    listed.write_text(f"photos/val/{lines[4]['id']}\r\n\r\n")
    assert json.loads(predict(listed).stdout)["candidates"][0] == pytest.approx(lines[4]["candidates"][0])
    listed.write_text(f"photos/val/{lines[4]['id']}\n\ngone.png\n")
    predict(listed).assert_error(2, "list.txt, line 3", "gone.png")


def timm_name(name):
    """Of a tensor of Transformers', by the names in torchvision's ResNet."""
    kind = "conv" if ".convolution." in name else "bn"
    for pattern, replacement in {
        r"resnet.embedder.embedder.\w+": f"{kind}1",
        r"resnet.encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
        r"\.layer\.(\d)\.\w+": lambda found: f".{kind}{int(found[1]) + 1}",
        r"shortcut.\w+": f"downsample.{int(kind == 'bn')}",
        "classifier.1": "fc",
    }.items():
        name = re.sub(pattern, replacement, name)
    return name


def test_timms_weights_pick_the_model_and_are_saved_as_transformers(dstrain):
    torch.manual_seed(0)
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 5}
    tensors = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).state_dict()
    (dstrain.folder / "start").mkdir()
    save_file(
        {timm_name(n): value for n, value in tensors.items()}, dstrain.folder / "start/model.safetensors"
    )
    preprocessing = {
        "input_size": [3, 20, 20],
        "interpolation": "bilinear",
        "crop_pct": 0.95,
        "std": [1, 2, 3],
    }
    config = {"architecture": "resnet18", "num_classes": 5, "pretrained_cfg": preprocessing}
    (dstrain.folder / "start/config.json").write_text(json.dumps(config))
    write_photos(dstrain.folder / "photos", 6)
    run = dstrain.train({"model.freeze": ["resnet"], "train.max_steps": 1, "train.save_every": 0}, base=JOB)

    saved = transformers.AutoModelForImageClassification.from_pretrained(run.folder / "model")
    assert list(saved.config.id2label.values()) == CLASSES
    for name, value in saved.resnet.named_parameters():
        assert torch.equal(value, tensors[f"resnet.{name}"]), name
    processor = json.loads((run.folder / "model/preprocessor_config.json").read_text())
    assert [processor[key] for key in ("size", "resample", "crop_pct")] == [{"shortest_edge": 20}, 2, 0.95]
    assert processor["image_std"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architecture": "resnet50d", "pretrained_cfg": {}}, '"resnet50d"'),
        (
            {"architecture": "resnet50", "pretrained_cfg": {}, "model_args": {"output_stride": 8}},
            "output_stride",
        ),
        ({"model_type": "resnet", "hidden_act": "gelu"}, '"hidden_act" is "gelu"'),
        ({"model_type": "resnet", "hidden_sizes": [48, 96, 192, 384]}, "hidden_sizes[0]"),
    ],
)
def test_a_variant_that_cannot_run_is_refused_by_name(dstrain, config, cause):
    (dstrain.folder / "start").mkdir()
    (dstrain.folder / "start/config.json").write_text(json.dumps(config))
    save_file({"conv1.weight": torch.zeros(1)}, dstrain.folder / "start/model.safetensors")
    dstrain.attempt(base=JOB).assert_error(2, "config.json", cause)


def test_all_broken_images_are_named_and_so_is_a_class_that_only_evaluation_has(dstrain):
    job = CIFAR_JOB | {"data.train": "photos"}
    paths = write_photos(dstrain.folder / "photos", 9)
    (dstrain.folder / "more" / "fox").mkdir(parents=True)
    shutil.copy(paths[0], dstrain.folder / "more" / "fox")
    dstrain.attempt({"data.eval": "more"}, base=job).assert_error(2, "more/fox", '"fox"')
    dstrain.attempt({"data.eval": "photos"}, base=job).assert_error(2, "every image", "data.eval_fraction")
    for path in paths[1:3]:
        path.write_bytes(path.read_bytes()[:700])
    dstrain.attempt(base=job).assert_error(2, "2 images", paths[1].name, paths[2].name, "cut short")


def test_a_folder_trains_a_cifar_network_as_the_same_images_in_cifars_format_do(dstrain):
    """Both hold out a share, and have the user's names for their classes."""
    pixels = np.random.default_rng(0).integers(256, size=(24, 3, 32, 32), dtype=np.uint8)
    labels = np.arange(24, dtype=np.uint8) % 3
    np.column_stack([labels, pixels.reshape(24, -1)]).tofile(dstrain.folder / "own.bin")
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (dstrain.folder / "photos" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(
            dstrain.folder / f"photos/{CLASSES[label]}/{number:02}.png"
        )
    job = CIFAR_JOB | {"data.labels": CLASSES, "data.eval_fraction": 0.25, "train.max_steps": 3}
    del job["data.eval"]
    folder, file = (dstrain.train({"data.train": source}, base=job) for source in ("photos", "own.bin"))
    assert_identical(folder, file)
    assert folder.summary["eval"] == file.summary["eval"]
    assert file.summary["eval"]["count"] == 6
    assert list(json.loads((file.folder / "model/config.json").read_text())["id2label"].values()) == CLASSES
